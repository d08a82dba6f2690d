import gc
import multiprocessing
import weakref

import pytest

import dlrt
from helpers import eventually, python


def test_an_owner_that_holds_its_iterator_is_collected_with_its_workers():
    class Trainer:
        def __init__(self):
            loader = dlrt.DataLoader(range(64), 2, num_workers=2, collate_fn=self.collate)
            self.batches = iter(loader)

        def collate(self, samples):
            return samples

    others = set(multiprocessing.active_children())
    trainer = Trainer()
    assert next(trainer.batches) == [0, 1]
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None
    eventually(lambda: set(multiprocessing.active_children()) <= others)


@pytest.mark.slow
def test_a_script_may_end_while_a_daemon_thread_reads():
    done = python("""
        import threading, time, dlrt
        class Slow:
            def __len__(self):
                return 10**6
            def __getitem__(self, index):
                time.sleep(0.001)
                return index
        loader = dlrt.DataLoader(Slow(), 4, collate_fn=list)
        threading.Thread(target=lambda: list(loader), daemon=True).start()
        time.sleep(0.3)
    """)
    assert (done.returncode, done.stderr) == (0, "")
