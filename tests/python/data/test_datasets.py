"""Python datasets that have indices."""

import collections
import dataclasses
import itertools
import random
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset, default_collate

import dlrt
from helpers import assert_same
from loading import Drawing, Logged, assert_resumes_at_every_step, draws, merged

Pair = collections.namedtuple("Pair", "left right")


def test_draws_depend_on_the_sample_and_the_epoch_but_not_on_the_workers():
    def two_epochs(workers):
        loader = dlrt.DataLoader(Drawing(12), 5, num_workers=workers, seed=0)
        return [draws(batch) for _ in range(2) for batch in loader]

    seen = two_epochs(0)
    assert seen == two_epochs(1) == two_epochs(4)
    numbers = [number for batch in seen for sample in batch for number in sample[1:]]
    assert len(set(numbers)) == len(numbers) == 2 * 12 * 6


def test_a_samples_draws_never_change():
    class Integers:
        def __len__(self):
            return 1

        def __getitem__(self, _):
            return [torch.randint(1000, ()).item(), np.random.randint(1000), random.getrandbits(10)]

    assert list(dlrt.DataLoader(Integers(), None, seed=7)) == [[832, 856, 377]]


def test_draws_are_uniform_and_independent_within_and_across_samples():
    class Many:
        def __len__(self):
            return 400

        def __getitem__(self, _):  # Past the 624 words that are filled in.
            own = [random.random() for _ in range(700)]
            return np.stack([torch.rand(700).numpy(), np.random.rand(700), own])

    (batch,) = dlrt.DataLoader(Many(), 400)
    x = (batch - 0.5) * 12**0.5
    for values in [x, x * x - 1, *(x * x.roll(1, dim) for dim in range(3))]:
        assert values.mean(dim=(0, 2)).abs().max() < 4 / (400 * 700) ** 0.5
    assert x.mean(dim=0).abs().max() < 5 / 400**0.5


@pytest.mark.parametrize("numpys", [np.random.MT19937, np.random.PCG64])
def test_the_training_processs_generators_are_left_alone(numpys):
    def next_draws(between):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(1)
        Drawing(1)[0]  # Leaves a cached Gaussian in each.
        seen = between()
        return Drawing(1)[0], seen

    before = np.random.get_bit_generator()
    np.random.set_bit_generator(numpys(0))
    try:
        loader = dlrt.DataLoader(Drawing(4), 2)
        after, seen = next_draws(lambda: list(map(draws, loader)))
        assert after == next_draws(list)[0]
        loader.set_epoch(0)
        assert list(map(draws, loader)) == seen
    finally:
        np.random.set_bit_generator(before)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_at_any_step_gives_the_same_batches(workers):
    assert_resumes_at_every_step(lambda: dlrt.DataLoader(Drawing(7), 3, True, num_workers=workers))


def test_a_resume_reads_no_sample_that_it_skips():
    dataset = Logged(10**12)
    loader = dlrt.DataLoader(dataset, 2)
    loader.load_state_dict(loader.state_dict() | {"position": 10**8})
    assert next(iter(loader)).tolist() == dataset.read == [10**8, 10**8 + 1]


@settings(max_examples=20)
@given(length=st.integers(0, 40), ranks=st.integers(1, 3), size=st.integers(1, 4), data=st.data())
def test_global_batches_are_the_same_for_any_workers_and_ranks(length, ranks, size, data):
    options = dict(shuffle=True, pad=False, seed=data.draw(st.integers()))
    dataset = Subset(Drawing(50), range(length))
    workers = data.draw(st.lists(st.integers(0, 2), min_size=ranks, max_size=ranks))
    shares = [
        dlrt.DataLoader(dataset, size, rank=rank, world_size=ranks, num_workers=count, **options)
        for rank, count in enumerate(workers)
    ]
    whole = merged([dlrt.DataLoader(dataset, size * ranks, **options)])
    assert merged(shares) == whole
    assert sorted(sample[0] for batch in whole for sample in batch) == list(range(length))


def test_an_evaluation_on_two_ranks_counts_each_sample_once():
    shares = [dlrt.DataLoader(range(21), 5, rank=r, world_size=2, pad=False) for r in range(2)]
    assert sorted(torch.cat([*shares[0], *shares[1]]).tolist()) == list(range(21))
    assert list(map(len, shares)) == [3, 2]


@pytest.mark.parametrize("ranks", [1, 3])
def test_two_ranks_state_resumes_on_another_number(ranks):
    def loaders(count):
        options = dict(world_size=count, pad=False)
        return [dlrt.DataLoader(range(29), 2, True, rank=r, **options) for r in range(count)]

    before, after = loaders(2), loaders(ranks)
    seen = [batch for loader in before for batch in itertools.islice(loader, 2)]
    assert before[0].state_dict() == before[1].state_dict()
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
        seen += loader
    assert sorted(torch.cat(seen).tolist()) == list(range(29))


def nested(i):
    return {
        "image": torch.full((2, 3), i, dtype=torch.bfloat16).t(),
        "pair": Pair(i / 2, (str(i), np.arange(2) + i)),
        "more": [torch.tensor(i), i % 2 == 0, {"name": b"x", "none": torch.empty(0), 3: i}],
        "ordered": collections.OrderedDict(a=np.float32(i), b=torch.tensor([1j])),
    }


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("size", [None, 2])
def test_nested_batches_are_torchs(workers, size):
    dataset = [nested(i) for i in range(5)]
    ours = dlrt.DataLoader(dataset, size, num_workers=workers)
    torchs = torch.utils.data.DataLoader(dataset, size)
    assert_same(list(ours), list(torchs))
    assert len(ours) == len(torchs)


leaves = st.sampled_from([0, 2**70, 1.5, True, "a", None, torch.ones(2), torch.ones(3), np.ones(2)])
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("ab"), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(first=trees, second=st.none() | trees)
def test_collating_gives_torchs_result_or_torchs_error(first, second):
    samples = [first, first if second is None else second]
    try:
        expected = default_collate(samples)
    except Exception as error:
        with pytest.raises(type(error)):
            list(dlrt.DataLoader(samples, 2))
    else:
        assert_same(list(dlrt.DataLoader(samples, 2)), [expected])


@dataclasses.dataclass
class Padded:
    rows: torch.Tensor
    strided: torch.Tensor
    noise: float


def pad(samples):
    rows = torch.nn.utils.rnn.pad_sequence(samples).t()
    return Padded(rows, rows[:, ::2], random.random())


def test_a_collate_fn_may_return_anything_and_is_seeded():
    dataset = [torch.arange(1 + 20_000 * (i % 4)) for i in range(8)]
    ours, inline = (
        list(dlrt.DataLoader(dataset, 2, collate_fn=pad, num_workers=n, seed=0)) for n in (2, 0)
    )
    assert_same([vars(batch) for batch in ours], [vars(batch) for batch in inline])
    assert ours[1].rows.stride() == inline[1].rows.stride() == (1, 2)
    assert len({batch.noise for batch in ours}) == 4


def test_a_subclass_of_tensor_keeps_its_type_through_a_worker():
    from torchvision import tv_tensors

    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYXY", canvas_size=(4, 5))
    ((got,),) = dlrt.DataLoader([boxes], collate_fn=list, num_workers=1)
    assert (type(got), got.canvas_size, got.tolist()) == (type(boxes), (4, 5), [[0, 1, 2, 3]])


def test_getitems_is_called_once_a_batch():
    class Batched(Logged):
        def __getitems__(self, indices):
            return [(index, len(indices)) for index in indices]

    dataset = Batched(5)
    assert [sizes.tolist() for _, sizes in dlrt.DataLoader(dataset, 3)] == [[3, 3, 3], [2, 2]]
    assert not dataset.read


def test_a_hugging_face_dataset_resumes_exactly():
    import datasets

    def noisy(batch):
        return {"x": batch["x"], "noise": [random.random() for _ in batch["x"]]}

    table = datasets.Dataset.from_dict({"x": [[i, -i] for i in range(7)]})
    assert_same(list(dlrt.DataLoader(table, 3)), list(torch.utils.data.DataLoader(table, 3)))
    table = table.with_transform(noisy)
    assert_resumes_at_every_step(lambda: dlrt.DataLoader(table, 3, True, num_workers=2))


def test_a_generator_gives_the_seed_and_a_dataset_may_grow_between_epochs():
    dataset = list(range(6))
    loader = dlrt.DataLoader(dataset, 9, True, generator=torch.Generator().manual_seed(5))
    assert (
        next(iter(loader)).tolist()
        == next(iter(dlrt.DataLoader(range(6), 9, True, seed=5))).tolist()
    )
    dataset.append(6)
    assert sorted(next(iter(loader)).tolist()) == list(range(7))


@pytest.mark.parametrize("dataset", [range(10), dlrt.data.Tensors(torch.arange(10))], ids=type)
def test_stats_count_what_was_handed_over_and_who_waited(dataset):
    loader = dlrt.DataLoader(dataset, 4)
    for _ in loader:
        time.sleep(0.01)
    stats = loader.stats(reset=True)
    assert stats.samples == 10
    assert stats.samples_per_second == pytest.approx(10 / stats.seconds)
    assert stats.wait_share > 0
    assert (1 - stats.wait_share) * stats.seconds >= 0.03
    assert loader.stats() == dlrt.LoaderStats(0, 0, 0, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(sampler=[0], shuffle=True), "shuffle cannot be combined"),
        (dict(batch_sampler=[[0]], batch_size=2), "batch_sampler cannot be combined"),
        (dict(batch_size=None, drop_last=True), "drop_last cannot be combined"),
        (dict(timeout=-1), "timeout must be"),
        (dict(multiprocessing_context="teleport"), "teleport"),
        (dict(sampler=torch.utils.data.DistributedSampler([0], 2, 0), world_size=2), "each shard"),
    ],
)
def test_arguments_that_conflict_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dlrt.DataLoader(range(3), **options)


def test_what_is_no_dataset_is_named():
    with pytest.raises(TypeError, match="a generator is not a dataset"):
        dlrt.DataLoader(i for i in range(3))


def test_a_mapping_whose_copies_share_their_content_reaches_the_device_whole():
    class Wrapper(collections.abc.MutableMapping):
        def __init__(self, samples):
            self.inner = {"x": torch.tensor(samples)}

        def __getitem__(self, key):
            return self.inner[key]

        def __setitem__(self, key, value):
            self.inner[key] = value

        def __delitem__(self, key):
            del self.inner[key]

        def __iter__(self):
            return iter(self.inner)

        def __len__(self):
            return len(self.inner)

    (batch,) = dlrt.DataLoader(range(3), 3, collate_fn=Wrapper, device="meta")
    assert (batch["x"].device.type, batch["x"].shape) == ("meta", (3,))
