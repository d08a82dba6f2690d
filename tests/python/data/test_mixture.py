"""Several sources in fixed shares."""

import itertools
import random

import pytest
import torch

import dlrt
from dlrt._loader.resumable import resume_mixture
from dlrt.data import Mixture, Tensors, Tokens
from launching import on_ranks
from loading import Drawing, assert_resumes_at_every_step, merged

SIZES = 7, 30, 11


def sources(is_native=True):
    """A sample is 100 times its source's number, and its own."""
    ranges = [torch.arange(size) + 100 * number for number, size in enumerate(SIZES)]
    return [Tensors(each) if is_native else [(value,) for value in each] for each in ranges]


def values(batches):
    return [value for (batch,) in batches for value in batch.tolist()]


def assert_each_goes_through_its_own_epochs(seen):
    for number, size in enumerate(SIZES):
        own = [value % 100 for value in seen if value // 100 == number]
        epochs = [own[at : at + size] for at in range(0, len(own), size)]
        assert len(epochs) > 1 and all(len(set(each)) == len(each) for each in epochs)
        assert epochs[0] != epochs[1]


@pytest.mark.parametrize("seed", range(8))
def test_shares_are_exact_over_any_stretch(seed):
    draws = random.Random(seed)
    weights = [draws.uniform(0.2, 1) for _ in SIZES]
    loader = dlrt.DataLoader(Mixture(sources(), weights, 53), 1, True, seed=seed)
    seen = [value for _ in range(9) for value in values(loader)]
    assert_each_goes_through_its_own_epochs(seen)
    for number, weight in enumerate(weights):
        counts = itertools.accumulate(value // 100 == number for value in seen)
        errors = [count - n * weight / sum(weights) for n, count in enumerate(counts, 1)]
        assert max(errors) - min(errors) < 2


def test_weights_change_at_a_resume_and_no_source_loses_its_place():
    seen, state = [], None
    for count, weights in [(2, [1, 1]), (3, [0, 1, 3]), (3, [0, 1, 3]), (3, [5, 4, 1])]:
        loader = dlrt.DataLoader(Mixture(sources()[:count], weights, 500), 1, True, seed=0)
        if state:
            loader.load_state_dict(state)
        stretch = values(itertools.islice(loader, 40))
        assert sum(value < 100 for value in stretch) == 40 * weights[0] // sum(weights)
        seen, state = seen + stretch, loader.state_dict()
    assert_each_goes_through_its_own_epochs(seen)
    with pytest.raises(RuntimeError, match="with the weight 0"):
        dlrt.DataLoader(Mixture(sources()[1:], length=500), 1, True).load_state_dict(state)


@pytest.mark.parametrize("length", [None, 5])
def test_a_mixture_may_grow_or_shrink_in_the_middle_of_an_epoch(length):
    first = dlrt.DataLoader(Mixture(sources()[:2], [1, 1]), 1, True, seed=0)
    seen = values(itertools.islice(first, 20))
    second = dlrt.DataLoader(Mixture(sources(), [1, 1, 1], length), 1, True)
    second.load_state_dict(first.state_dict())
    assert_each_goes_through_its_own_epochs(seen + [v for _ in range(40) for v in values(second)])


def test_going_back_before_a_change_of_weights_goes_back_to_the_change():
    first, second = (dlrt.DataLoader(Mixture(sources(), [w, 1, 1]), 1) for w in (1, 4))
    values(itertools.islice(first, 20))
    second.load_state_dict(first.state_dict())
    after_change = values(itertools.islice(second, 9))
    second.set_epoch(0)
    assert values(second)[:9] == after_change


def test_an_order_that_would_never_reach_some_samples_is_refused():
    mixture = Mixture(sources(), [9, 1, 1])
    with pytest.raises(ValueError, match="its own order"):
        dlrt.DataLoader(mixture, sampler=torch.utils.data.RandomSampler(mixture))
    with pytest.raises(ValueError, match="its own order"):
        dlrt.DataLoader(torch.utils.data.Subset(mixture, range(9)))
    with pytest.raises(ValueError, match="its own order"):
        dlrt.DataLoader(torch.utils.data.ConcatDataset([mixture]))
    with pytest.raises(ValueError, match="its own order"):
        list(torch.utils.data.DataLoader(mixture))


def test_a_plain_torch_loader_becomes_one_that_mixes():
    theirs = torch.utils.data.DataLoader(Mixture(sources(), [1, 1, 1]), 1, shuffle=True)
    loader = dlrt.DataLoader.from_torch(theirs)
    assert_each_goes_through_its_own_epochs([v for _ in range(5) for v in values(loader)])


@pytest.mark.parametrize("seed", range(6))
def test_what_drop_last_leaves_out_comes_in_the_next_epoch(seed):
    draws, seen, state = random.Random(seed), [], None
    for _ in range(12):
        mixture = Mixture(sources(), [1, 1, 1], 23)
        loader = dlrt.DataLoader(mixture, draws.choice([4, 6, 9]), drop_last=True)
        if state:
            loader.load_state_dict(state)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        seen += values(itertools.islice(batches, draws.randrange(1, 8)))
        state = loader.state_dict()
    for number, size in enumerate(SIZES):
        own = [value % 100 for value in seen if value // 100 == number]
        assert own == [turn % size for turn in range(len(own))]


def test_sources_keep_their_places_wherever_a_trainer_puts_the_loader():
    seen, state = [], None
    for size, weights, place in [
        (4, [3, 1, 1], None),
        (5, [0, 1, 1], (9, 2)),
        (2, [1, 1, 1], (0, 7)),
    ]:
        loader = dlrt.DataLoader(Mixture(sources(), weights, 60), size)
        if place:
            assert resume_mixture(loader, state, *place)
            assert (loader.epoch, loader.position) == (place[0], place[1] * size)
        seen += values(itertools.islice(loader, 6))
        state = loader.state_dict()
    for number, size in enumerate(SIZES):
        own = [value % 100 for value in seen if value // 100 == number]
        assert own == [turn % size for turn in range(len(own))]


def take_over_an_early_loader():
    early, own = (dlrt.DataLoader(range(8), world_size=size) for size in (None, 1))
    dlrt.init()
    assert dlrt.DataLoader.from_torch(own) is own
    with pytest.raises(ValueError, match="before the process group"):
        dlrt.DataLoader.from_torch(early)


@pytest.mark.slow
def test_a_trainer_refuses_a_loader_that_would_give_all_ranks_the_same_batches():
    on_ranks(2, take_over_an_early_loader, init=False)


def test_files_of_one_length_may_move_but_not_change_places(tmp_path):
    def loader(names):
        for name in names:
            (tmp_path / name).write_bytes(bytes(9))
        return dlrt.DataLoader(Mixture([Tokens(tmp_path / name, 2, "uint8") for name in names]))

    next(iter(first := loader("ab")))
    (moved := loader("cd")).load_state_dict(first.state_dict())
    assert moved.position == 1
    with pytest.raises(RuntimeError, match="Source 0 of the mixture"):
        loader("ba").load_state_dict(first.state_dict())


def test_native_sources_stay_native_and_others_give_the_same_batches():
    native, other = (
        dlrt.DataLoader(Mixture(sources(each), [1, 2, 3]), 5, True, seed=2, num_workers=2)
        for each in (True, False)
    )
    assert isinstance(native._reader, dlrt._C.DataLoader)
    assert values(native) + values(native) == values(other) + values(other)


def test_samples_and_their_draws_are_the_same_on_any_ranks_and_after_a_resume():
    def loader(**options):
        mixture = Mixture([Drawing(5), Drawing(9)], [3, 1], 18)
        return dlrt.DataLoader(mixture, shuffle=True, seed=0, global_batch_size=6, **options)

    assert merged([loader()]) == merged([loader(rank=r, world_size=3) for r in range(3)])
    assert_resumes_at_every_step(loader)


@pytest.mark.parametrize("weights", [[1, 1], [0, 0, 0], [1, -1, 1], [1, float("nan"), 1]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        Mixture(sources(), weights)
