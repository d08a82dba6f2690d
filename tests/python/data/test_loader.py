import itertools
import resource

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlrt
from helpers import assert_same, restore, save


def counting(length, batch_size=4, shuffle=True, **options):
    return dlrt.DataLoader(dlrt.data.Tensors(torch.arange(length)), batch_size, shuffle, **options)


def epoch(loader):
    return [x.tolist() for (x,) in loader]


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_save_at_any_step_resumes_twice_over_to_the_same_batches(workers):
    def life(state, steps):
        """Returns what it saw, the ends of epochs too, and its state after the last step."""
        loader, seen = counting(10, num_workers=workers), []
        loader.load_state_dict(state)
        for number in range(loader.epoch, 2):
            for (x,) in loader:
                seen.append(x.tolist())
                if (steps := steps - 1) == 0:
                    return seen, loader.state_dict()
            seen.append(f"end of {number}")
        return seen, loader.state_dict()

    start = counting(10).state_dict()
    expected, _ = life(start, -1)
    assert len(expected) == 8
    for first, second in itertools.product(range(1, 7), repeat=2):
        a, state = life(start, first)
        b, state = life(state, second)
        assert a + b + life(state, -1)[0] == expected


def test_without_set_epoch_each_epoch_has_its_own_order_and_ranks_stay_disjoint():
    ranks = [counting(40, rank=rank, world_size=2) for rank in range(2)]
    orders = [flat(epoch(ranks[0]) + epoch(ranks[1])) for _ in range(4)]
    assert all(sorted(order) == list(range(40)) for order in orders)
    assert len(set(map(tuple, orders))) == 4


@given(
    length=st.integers(0, 70), ranks=st.integers(1, 4), size=st.integers(1, 5), seed=st.integers()
)
def test_global_batches_do_not_depend_on_the_number_of_ranks(length, ranks, size, seed):
    shares = [
        epoch(counting(length, size, seed=seed, rank=rank, world_size=ranks, pad=False))
        for rank in range(ranks)
    ]
    merged = [flat(step) for step in itertools.zip_longest(*shares, fillvalue=[])]
    assert merged == epoch(counting(length, size * ranks, seed=seed))


@pytest.mark.parametrize("workers", [0, 2])
def test_five_thousand_kept_batches_stay_unchanged_with_few_descriptors(workers):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        kept = [x[1:] for (x,) in counting(10_000, 2, False, num_workers=workers)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert torch.equal(torch.cat(kept), torch.arange(1, 10_000, 2))


@pytest.mark.parametrize("drop_last", [False, True])
def test_unshuffled_batches_are_torchs(drop_last):
    tensors = torch.randn(3, 11, 2).transpose(0, 1), torch.rand(11) > 0.5, torch.empty(11, 0)
    dataset = torch.utils.data.TensorDataset(*tensors)
    ours = dlrt.DataLoader(dataset, 4, drop_last=drop_last)
    torchs = torch.utils.data.DataLoader(dlrt.data.Tensors(*tensors), 4, drop_last=drop_last)
    assert_same(list(ours), list(torchs))
    assert len(ours) == len(torchs)


def test_loading_leaves_the_processs_generator_alone():
    before = torch.get_rng_state()
    assert len(epoch(counting(9, num_workers=1, seed=0))) == 3
    assert torch.equal(torch.get_rng_state(), before)


def test_break_changes_nothing_and_the_next_iteration_begins_the_next_epoch():
    loader, reference = counting(12, seed=0), counting(12, seed=0)
    first, second = epoch(reference), epoch(reference)
    stale = iter(loader)
    assert loader.peek()[0].tolist() == next(stale)[0].tolist() == first[0]
    assert (loader.epoch, loader.position, loader.peek()[0].tolist()) == (0, 4, first[1])
    assert epoch(loader) == second
    with pytest.raises(RuntimeError, match="a new iteration"):
        next(stale)
    loader.set_epoch(0)
    assert epoch(loader) == first


def test_a_resume_takes_the_saved_seed_and_allows_another_batch_size(run):
    loader, resumed = counting(12, seed=5), counting(12, batch_size=3, seed=6)
    batches = iter(loader)
    next(batches)
    save(run, dict(loader=loader))
    restore(run, dict(loader=resumed))
    assert flat(epoch(resumed)) == flat(epoch(batches))


def test_a_dataset_may_change_between_epochs_but_not_inside_one(run):
    loader = counting(12)
    next(iter(loader))
    save(run / "inside", dict(loader=loader))
    with pytest.raises(
        dlrt.CheckpointError, match="epoch of 12 samples, but the dataset now has 13"
    ):
        restore(run / "inside", dict(loader=counting(13)))
    epoch(loader)
    save(run / "between", dict(loader=loader))
    longer = counting(13)
    restore(run / "between", dict(loader=longer))
    assert (longer.epoch, len(flat(epoch(longer)))) == (2, 13)


def test_numpy_arrays_are_taken_as_people_have_them(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6.0).reshape(3, 2))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    data = dlrt.data.Tensors(mapped, np.arange(3)[::-1], np.arange(3, dtype=">i4"))
    (batch,) = dlrt.DataLoader(data, 3)
    assert [x.tolist() for x in batch] == [mapped.tolist(), [2, 1, 0], [0, 1, 2]]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="tensor 1 has 2 rows and tensor 0 has 3"):
        dlrt.data.Tensors(torch.ones(3), torch.ones(2))
    for options in (dict(batch_size=0), dict(rank=1), dict(num_workers=-1)):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be from"):
            counting(3, **options)


@pytest.mark.parametrize("length", [12, 24])
def test_zipped_loaders_resume_at_the_last_step_of_an_epoch(run, length):
    def job(directory, stop):
        a, b, seen = counting(12, seed=1), counting(length, seed=2), []
        with dlrt.CheckpointManager(directory, dict(a=a, b=b), max_steps=stop) as checkpoints:
            checkpoints.restore()
            for _ in range(a.epoch, 3):
                for (x,), (y,) in zip(a, b, strict=False):
                    seen.append((x.tolist(), y.tolist()))
                    checkpoints.step()
                    if checkpoints.done:
                        return seen
        return seen

    assert job(run / "resumed", 3) + job(run / "resumed", 99) == job(run / "straight", 99)
