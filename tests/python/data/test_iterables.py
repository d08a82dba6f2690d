import itertools
import random
import time
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, get_worker_info

import dlrt
from helpers import assert_same, restore, save
from loading import assert_resumes_at_every_step, merged

pytestmark = pytest.mark.slow

WORKERS = [dict(), dict(num_workers=2), dict(num_workers=2, persistent_workers=True)]


def own_part(length):
    info = get_worker_info()
    return range(info.id, length, info.num_workers) if info else range(length)


class Plain(IterableDataset):
    def __iter__(self):
        return ((index, random.random()) for index in own_part(9))


class Remembering(IterableDataset):
    def __init__(self):
        self.next, self.passes, self.read = 0, 0, 0

    def __iter__(self):
        for index in own_part(9)[self.next :]:
            self.next += 1
            self.read += 1
            yield index, self.passes + random.random()
        self.next, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"next": self.next, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("options", WORKERS, ids=str)
@pytest.mark.parametrize("size", [2, 3])
def test_an_iterable_resumes_through_its_state_dict(options, size):
    assert_resumes_at_every_step(lambda: dlrt.DataLoader(Remembering(), size, **options))


def test_with_a_state_dict_only_the_last_batch_is_read_again():
    first, second = (dlrt.DataLoader(Remembering(), 2) for _ in range(2))
    list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 2
    assert second.dataset.read == 2 + 3


@pytest.mark.parametrize("options", WORKERS[:2], ids=str)
def test_an_iterable_with_no_state_resumes_by_replay_and_says_what_that_costs(options, caplog):
    assert_resumes_at_every_step(lambda: dlrt.DataLoader(Plain(), 2, **options))
    assert "resumes by reading 4 samples again" in caplog.text


@pytest.mark.parametrize("options", [*WORKERS, dict(num_workers=3, drop_last=True)], ids=str)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_an_iterables_batches_come_in_torchs_order(options):
    ours, torchs = (
        kind(Plain(), 2, **options) for kind in (dlrt.DataLoader, torch.utils.data.DataLoader)
    )
    expected = [x.tolist() for x, _ in torchs]
    next(iter(ours))  # An unfinished epoch leaves nothing behind.
    assert [x.tolist() for x, _ in ours] == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_stream_resumes_exactly(workers):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"x": range(10)}).to_iterable_dataset(num_shards=4)
        return dlrt.DataLoader(stream.map(lambda row: {"y": -row["x"]}), 3, num_workers=workers)

    assert_resumes_at_every_step(make)


def test_ranks_share_out_an_iterable_with_equal_steps():
    def ranks(count, size, **options):
        return [
            dlrt.DataLoader(Plain(), size, rank=r, world_size=count, seed=0, **options)
            for r in range(count)
        ]

    assert merged(ranks(2, 2, pad=False)) == merged(ranks(1, 4))
    assert [len(list(loader)) for loader in ranks(2, 2)] == [3, 3]


def test_a_look_ahead_does_not_use_up_an_iterable():
    looking, plain = (dlrt.DataLoader(Remembering(), 2, seed=0) for _ in range(2))
    batches = iter(looking)
    for batch in plain:
        assert_same([looking.peek(), next(batches)], [batch, batch])


def test_the_workers_may_change_only_between_epochs(run):
    loader, other = dlrt.DataLoader(Plain(), 2, num_workers=2), dlrt.DataLoader(Plain(), 2)
    batches = iter(loader)
    next(batches)
    save(run / "inside", dict(loader=loader))
    with pytest.raises(
        dlrt.CheckpointError, match="num_workers; it can only change between epochs"
    ):
        restore(run / "inside", dict(loader=other))
    list(batches)
    save(run / "between", dict(loader=loader))
    restore(run / "between", dict(loader=other))
    assert (other.epoch, len(list(other))) == (1, 5)


def test_a_state_that_cannot_be_stored_leaves_the_resume_to_replay():
    class Opaque(Plain):
        def state_dict(self):
            return {"file": object()}

        def load_state_dict(self, state):
            raise AssertionError

    assert_resumes_at_every_step(lambda: dlrt.DataLoader(Opaque(), 4))


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_a_hugging_face_stream_can_run_the_same_epoch_again(options):
    import datasets

    stream = datasets.Dataset.from_dict({"x": range(6)}).to_iterable_dataset(num_shards=2)
    loader = dlrt.DataLoader(stream, 3, **options)
    for _ in range(2):
        loader.set_epoch(0)
        assert len(list(loader)) == 2


class SharedEpoch(torch.utils.data.IterableDataset):
    """Sets its epoch as Hugging Face's does, but slowly."""

    def __init__(self):
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()

    def set_epoch(self, epoch):
        difference = epoch - int(self.epoch)
        time.sleep(0.05)
        self.epoch += difference

    def __iter__(self):
        yield int(self.epoch)


def test_workers_take_turns_to_set_an_epoch_that_they_share():
    loader = dlrt.DataLoader(SharedEpoch(), None, num_workers=3)
    assert [list(loader) for _ in range(3)] == [[0] * 3, [1] * 3, [2] * 3]


class Given(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return map(self.make, range(8))


def resumed_with(before, after):
    first, second = (dlrt.DataLoader(Given(make), 2, collate_fn=len) for make in (before, after))
    list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    return list(second)


SAMPLES = {
    "number": lambda n: n,
    "text": lambda n: {"text": f"sample {n}"},
    "bytes": lambda n: [b"%d" % n],
    "floats": lambda n: (torch.full((3, 99), n / 7).T, 0),
    "array": lambda n: np.full((4, 4), n / 7)[::2],
    "tokens": lambda n: np.array([0] * 99 + [n]),
    "image": lambda n: Image.new("L", (2, 2), n),
    "object": lambda n: types.SimpleNamespace(x=n),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_stream_that_comes_again_in_another_order_is_refused(kind):
    make = SAMPLES[kind]
    assert resumed_with(make, make) == [2]
    with pytest.raises(RuntimeError, match="after 6 samples: the stream gives different samples"):
        resumed_with(make, lambda n: make({0: 1, 1: 0}.get(n, n)))


def test_other_last_bits_and_another_folder_are_the_same_stream():
    def sample(n, scale, folder):
        return {
            "x": torch.arange(50.0).sin() * n * scale,
            "path": f"{folder}/{n}.jpg",
            "__url__": folder,
        }

    assert resumed_with(lambda n: sample(n, 1, "/a"), lambda n: sample(n, 1 + 2e-7, "/b")) == [2]


def test_a_hugging_face_shuffle_with_no_seed_is_warned_of_at_once():
    import datasets

    stream = datasets.Dataset.from_dict({"x": range(6)}).to_iterable_dataset(num_shards=2)
    with pytest.warns(UserWarning, match="shuffled with no seed"):
        dlrt.DataLoader(stream.shuffle())
    dlrt.DataLoader(stream.shuffle(seed=1))
