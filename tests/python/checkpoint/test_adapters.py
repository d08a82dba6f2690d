import queue

import pytest

from dlrt._state.adapter import ADAPTERS, Adapter
from helpers import restore, save


@pytest.fixture
def queue_adapter():
    class QueueAdapter(Adapter):
        @staticmethod
        def understands(value):
            return isinstance(value, queue.Queue)

        def read(self):
            return list(self.target.queue)

        def write(self, state):
            self.target.queue.clear()
            self.target.queue.extend(state)

    yield
    ADAPTERS.remove(QueueAdapter)


def test_defining_an_adapter_is_enough_to_save_a_new_kind_of_object(queue_adapter, run):
    saved, restored = queue.Queue(), queue.Queue()
    saved.put(7)
    save(run, dict(work=saved))
    restore(run, dict(work=restored))
    assert restored.get_nowait() == 7
