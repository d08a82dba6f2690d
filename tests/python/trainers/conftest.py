import pytest
from tensorboard.summary.writer import event_file_writer


@pytest.fixture(autouse=True)
def event_files_in_order(monkeypatch):
    """These tests restart within a second, and TensorBoard would read file 10 before file 9."""
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(1000))
