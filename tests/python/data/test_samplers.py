import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import dlrt
from helpers import assert_same, restore, small_state, snapshot, train
from loading import Drawing, assert_resumes_at_every_step, merged


class Buckets:
    """Batches of uneven sizes, drawn lazily from the global generators and from one of its own."""

    def __init__(self):
        self.own = np.random.default_rng(3)

    def __iter__(self):
        order = self.own.permutation(9).tolist()
        while order:
            size = random.randint(1, 4)
            yield order[:size]
            order = order[size:]


class Counter:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return ((i + self.passes) % 9 for i in range(9))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


def own_generator():
    return torch.Generator().manual_seed(4)


ORDERS = {
    "weighted": lambda: dict(sampler=data.WeightedRandomSampler(range(9), 8), batch_size=3),
    "own generator": lambda: dict(
        sampler=data.WeightedRandomSampler(range(9), 8, generator=own_generator()), batch_size=3
    ),
    "nested": lambda: dict(
        batch_sampler=data.BatchSampler(
            data.RandomSampler(range(9), generator=own_generator()), 4, False
        )
    ),
    "distributed": lambda: dict(sampler=data.DistributedSampler(range(9), 2, 1), batch_size=2),
    "buckets": lambda: dict(batch_sampler=Buckets()),
    "state_dict": lambda: dict(sampler=Counter(), batch_size=4),
}


@pytest.mark.parametrize("order", ORDERS)
def test_a_sampler_resumes_exactly_while_the_workers_change(order):
    workers = itertools.cycle([0, 2, 1])
    seen = assert_resumes_at_every_step(
        lambda: dlrt.DataLoader(Drawing(9), num_workers=next(workers), **ORDERS[order]())
    )
    indices = [item if isinstance(item, str) else item[0].tolist() for item in seen]
    middle = indices.index("end of 0")
    assert indices[:middle] != indices[middle + 1 : -1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("order", ["own generator", "nested", "state_dict"])
def test_a_sampler_with_its_own_randomness_gives_torchs_batches(order, workers):
    source = dlrt.data.Tensors(torch.arange(9))
    ours = dlrt.DataLoader(source, num_workers=workers, **ORDERS[order]())
    torchs = data.DataLoader(source, **ORDERS[order]())
    for _ in range(2):
        assert_same(list(ours), list(torchs))
    if order != "state_dict":
        assert len(ours) == len(torchs)


@pytest.mark.parametrize("order", ORDERS)
def test_a_look_ahead_changes_nothing(order):
    looking, plain = (dlrt.DataLoader(Drawing(9), seed=0, **ORDERS[order]()) for _ in range(2))
    for _ in range(2):
        expected, batches = list(plain), iter(looking)
        for batch in expected:
            assert_same([looking.peek(), next(batches)], [batch, batch])
        looking.peek()
        assert next(batches, None) is None


@pytest.mark.parametrize("order", ["weighted", "buckets"])
def test_ranks_share_out_a_samplers_order(order):
    def ranks(count, **options):
        given = [ORDERS[order]() for _ in range(count)]
        return [
            dlrt.DataLoader(Drawing(9), rank=rank, world_size=count, seed=0, **options, **each)
            for rank, each in enumerate(given)
        ]

    assert sum(merged(ranks(3, pad=False)), []) == sum(merged(ranks(1)), [])  # noqa: RUF017
    assert len({len(list(loader)) for loader in ranks(3)}) == 1


def test_an_endless_sampler_and_keys_that_are_no_numbers():
    table = {"a": 1, "b": 2}

    class Endless:
        def __iter__(self):
            return itertools.cycle("abb")

    loader = dlrt.DataLoader(table, 2, sampler=Endless(), num_workers=1)
    assert [x.tolist() for x in itertools.islice(loader, 3)] == [[1, 2], [2, 1], [2, 2]]


def test_a_sampler_that_cannot_be_put_back_is_an_error_and_not_another_order():
    class Fickle:
        passes = 0

        def __iter__(self):
            Fickle.passes += 1
            return iter(range(Fickle.passes, 9))

    first, second = (dlrt.DataLoader(range(9), 2, sampler=Fickle()) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match="a different order than when"):
        list(second)
    second.set_epoch(1)
    assert list(second)


def test_a_resume_comes_back_to_the_evaluation_after_a_samplers_epoch(run):
    straight, resumed = (dlrt.DataLoader(Drawing(9), **ORDERS["own generator"]()) for _ in range(2))
    with dlrt.CheckpointManager(run, dict(loader=straight)) as checkpoints:
        list(straight)
        with checkpoints.evaluating():
            pass
    restore(run, dict(loader=resumed))
    assert (resumed.epoch, resumed.position, list(resumed)) == (0, 8, [])
    assert_same(list(resumed), list(straight))


def test_an_index_past_a_native_sources_end_is_named():
    loader = dlrt.DataLoader(dlrt.data.Tensors(torch.arange(3)), sampler=[-1, 3], num_workers=1)
    batches = iter(loader)
    assert next(batches)[0].tolist() == [2]
    with pytest.raises(IndexError, match="gave 3, and the dataset has 3"):
        next(batches)


def job_of(directory, stop, build):
    """`build` gives the state, and a function that takes each batch and returns what to compare."""
    torch.manual_seed(0)
    state, use = build()
    seen = []
    with dlrt.CheckpointManager(directory, state, max_steps=stop) as checkpoints:
        checkpoints.restore()
        while not checkpoints.done:
            for batch in state["loader"]:
                seen.append(use(batch))
                checkpoints.step()
                if checkpoints.done:
                    break
    return seen


def mining():
    sampler = data.WeightedRandomSampler(torch.ones(12), 12)

    def use(batch):
        sampler.weights[batch] *= 0.3
        return batch, sampler.weights.clone()

    return dict(loader=dlrt.DataLoader(range(12), 3, sampler=sampler), weights=sampler.weights), use


def sharing_a_generator():
    generator = own_generator()
    loader = dlrt.DataLoader(
        range(12), 3, sampler=data.RandomSampler(range(12), generator=generator)
    )
    return dict(
        generator=generator, loader=loader
    ), lambda batch: batch + torch.rand(3, generator=generator)


def referring_to_the_trainer():
    class Curriculum(list):
        pass

    sampler, state = Curriculum(range(12)), small_state() | dict(counts={"steps": 0})
    sampler.trainer = dict(state)

    def use(batch):
        train(state)
        state["counts"]["steps"] += 1
        return snapshot({"model": state["model"]}), state["counts"]["steps"]

    return state | dict(loader=dlrt.DataLoader(range(12), 3, sampler=sampler)), use


def rebinding_a_long_list():
    class Pairs:
        def __init__(self):
            self.items = [(index, 0) for index in range(40_000)]

        def __iter__(self):
            self.items = random.sample(self.items, len(self.items))
            return (index for index, _ in self.items[:12])

    return dict(loader=dlrt.DataLoader(range(40_000), 3, sampler=Pairs())), lambda batch: batch


@pytest.mark.parametrize(
    "build", [mining, sharing_a_generator, referring_to_the_trainer, rebinding_a_long_list]
)
def test_putting_a_sampler_back_undoes_nothing_else_that_was_restored(run, build):
    resumed = [each for stop in (2, 4, 7, 11) for each in job_of(run / "resumed", stop, build)]
    assert_same(resumed, job_of(run / "straight", 11, build))


def test_what_the_script_sets_before_a_restore_stays():
    first, second = (dlrt.DataLoader(range(9), sampler=data.RandomSampler(range(9))) for _ in "ab")
    list(first)
    second.sampler._num_samples = 4
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 4
