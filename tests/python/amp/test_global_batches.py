"""MixedPrecision with a loader: updates that do not depend on the number of ranks."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dlrt
from dlrt.data import Tensors
from helpers import assert_same, command, snapshot
from launching import on_ranks


class Awkward(nn.Module):
    """It has all that could depend on the ranks, and is large enough for two buckets if asked."""

    def __init__(self, width=8):
        super().__init__()
        self.first, self.norm = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)
        self.shared = nn.Linear(3, 3)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.rare, self.never = nn.Linear(3, 3), nn.Linear(3, 3)
        self.twins = nn.ParameterList([torch.zeros(3), torch.zeros(3)])
        self.wide = nn.Parameter(torch.randn(width))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        x = nn.functional.dropout(self.norm(self.first(x)).mean((2, 3)), 0.2)
        for _ in range(2):
            x = checkpoint(self.shared, x, use_reentrant=True)
        x = self.rare(x) if np.random.random() < 0.15 else x
        x = x + (self.twins[0].view(1, 3) + self.twins[1].view(1, 3))  # They get one gradient.
        return self.spectral(x) * random.random() * self.wide[:3]


def samples(count):
    return Tensors(torch.randn(count, 2, 3, 3, generator=torch.Generator().manual_seed(1)))


def job(count=23, size=14, micro=2, dtype=None, weighs=False, wraps=False, width=8, **loading):
    torch.manual_seed(0)
    model = Awkward(width)
    if wraps and torch.distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    if loading.pop("in_python", False):
        loading["collate_fn"] = lambda batch: torch.utils.data.default_collate(batch)
    if loading.pop("has_sampler", False):
        loading["sampler"] = torch.utils.data.RandomSampler(range(count))
    loader = dlrt.DataLoader(
        samples(count), global_batch_size=size, micro_batch_size=micro, seed=3, **loading
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    amp = dlrt.MixedPrecision(model, optimizer, dtype=dtype, loader=loader, clip_norm=0.5)

    def learn(x):
        with amp.autocast():
            loss = (model(x).float() - 1).square().mean()
        return amp.backward(
            loss, weight=x[0, 0, 0, 0].relu() if weighs and x[0, 0, 0, 1] < 1 else None
        )

    return dict(model=model, optimizer=optimizer, amp=amp, loader=loader), learn


def result(state):
    model = getattr(state["model"], "module", state["model"])
    return snapshot(state | dict(model=model)) | dict(loss=state["amp"].loss, drawn=torch.rand(1))


def seeded_settings(seed):
    draws = random.Random(seed)
    micro = draws.randint(1, 3)
    size = draws.randint(4 * micro, 11 * micro)
    order = draws.choice([{}, dict(shuffle=True), dict(has_sampler=True)])
    return order | dict(
        count=2 * size + draws.choice([0, 1, micro + 1, size - 1]),
        size=size,
        micro=micro,
        dtype=draws.choice([None, torch.float16, torch.bfloat16]),
        weighs=draws.random() < 0.5,
        wraps=draws.random() < 0.5,
        in_python=draws.random() < 0.5,
        drop_last=draws.random() < 0.2,
        width=7_000_000 if seed == 0 else 8,
    )


def train_in_many_ways():
    results = []
    for seed in range(14):
        state, learn = job(**seeded_settings(seed))
        loader = state["loader"]
        for _ in range(2):
            updates = [learn(x) for (x,) in loader]
            assert (len(updates), sum(updates)) == (len(loader), loader.steps_per_epoch)
        assert state["amp"].skipped_steps < 2 * loader.steps_per_epoch
        results.append(result(state))
        if seed == 0:  # Too large to send.
            results[-1] = [each.double().sum() for each in state["model"].parameters()]
    return results


@pytest.mark.slow
def test_the_bits_are_the_same_on_any_number_of_ranks():
    (alone,) = on_ranks(1, train_in_many_ways)
    for ranks in (2, 3, 4):
        for each in on_ranks(ranks, train_in_many_ways):
            assert_same(each, alone)


def train_from(directory, fetches):
    """Leaves the loop with a batch in hand, which may be in the middle of a rank's share."""
    state, learn = job(count=60, has_sampler=True)
    drawn = []
    with dlrt.CheckpointManager(directory, state) as checkpoints:
        if checkpoints.restore():
            drawn.append(torch.rand(1))
        for (x,) in state["loader"]:
            if checkpoints.current_step == fetches:
                return None
            if learn(x):
                checkpoints.step()
    return result(state), drawn


@pytest.mark.slow
def test_a_run_that_leaves_its_loop_goes_on_with_other_ranks(tmp_path):
    (straight,) = on_ranks(1, train_from, tmp_path / "straight", None)
    for ranks, step in [(4, 1), (1, 2)]:
        on_ranks(ranks, train_from, tmp_path / "run", step)
    first, _, added = on_ranks(3, train_from, tmp_path / "run", None)
    assert_same(added, (straight[0], first[1]))


def train_with_a_meter(directory):
    state, learn = job()
    with dlrt.CheckpointManager(directory, state, meter=dlrt.Meter(directory)) as checkpoints:
        checkpoints.restore()
        for (x,) in state["loader"]:
            if learn(x):
                checkpoints.step()


@pytest.mark.slow
def test_a_report_draws_the_number_of_ranks_once_it_has_changed(tmp_path):
    drawn, page = [], tmp_path / "page.html"
    for ranks in (2, 1):
        on_ranks(ranks, train_with_a_meter, tmp_path / "run")
        assert command("report", tmp_path / "run", "--out", page)[0] == 0
        drawn.append("<b>Ranks</b>" in page.read_text())
    assert drawn == [False, True]


def train_sharded(shards):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(18, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3)
    )
    if shards:
        fully_shard(model)
    loader = dlrt.DataLoader(samples(22), global_batch_size=10, micro_batch_size=2, seed=0)
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters(), 0.1), loader=loader)
    losses = [amp.loss for (x,) in loader if amp.backward(model(x).square().mean())]
    whole = [each.full_tensor() if shards else each for each in model.parameters()]
    return losses, [each.detach() for each in whole], list(model.buffers())


@pytest.mark.slow
def test_a_sharded_model_has_the_same_batches_and_draws_and_agrees_within_rounding():
    torch.testing.assert_close(
        on_ranks(3, train_sharded, True)[2], on_ranks(1, train_sharded, False)[0]
    )


@pytest.fixture(autouse=True)
def own_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("weighs", [False, True])
def test_an_update_is_that_of_the_whole_batch(weighs):
    torch.manual_seed(0)
    x, model = torch.randn(11, 4), nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Linear(4, 1))
    whole = copy.deepcopy(model)
    loader = dlrt.DataLoader(Tensors(x), global_batch_size=12, micro_batch_size=3)
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters(), 1), loader=loader)
    for (part,) in loader:
        amp.backward(model(part).square().mean(), weight=7 * len(part) if weighs else None)
    (loss := whole(x).square().mean()).backward()
    torch.optim.SGD(whole.parameters(), 1).step()
    torch.testing.assert_close((model.state_dict(), amp.loss), (whole.state_dict(), loss))
    assert model[0].running_var.eq(1).all()


def test_running_statistics_take_one_step_towards_the_mean_of_the_micro_batches():
    x, model = torch.randn(8, 4), nn.BatchNorm1d(4, momentum=0.25)
    loader = dlrt.DataLoader(Tensors(x), global_batch_size=8, micro_batch_size=3)
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters(), 1), loader=loader)
    assert [amp.backward(model(part).sum()) for (part,) in loader] == [False, False, True]
    torch.testing.assert_close(model.running_mean, x.mean(0) / 4)
    assert model.num_batches_tracked == 1


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_a_micro_batch_of_no_weight_leaves_no_trace(dtype):
    x, model = torch.randn(12, 4), nn.BatchNorm1d(4, momentum=1)
    x[3:] = torch.nan
    loader = dlrt.DataLoader(Tensors(x), global_batch_size=6, micro_batch_size=3)
    optimizer = torch.optim.AdamW(model.parameters())
    amp = dlrt.MixedPrecision(model, optimizer, loader=loader, dtype=dtype)
    for (part,) in loader:
        amp.backward(model(part).mean(), weight=0 if part.isnan().any() else None)
    torch.testing.assert_close(model.running_mean, x[:3].mean(0))
    assert (amp.skipped_steps, optimizer.state[model.bias]["step"]) == (0, 1)


def evaluate_on_the_training_loader():
    torch.manual_seed(torch.distributed.get_rank())
    model, outside = nn.Linear(1, 1), nn.Linear(1, 1)
    loader = dlrt.DataLoader(range(7), global_batch_size=6, micro_batch_size=2, seed=0)
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(outside.parameters()), loader=loader)
    with torch.no_grad():
        seen = torch.cat(list(loader)).tolist()
    return seen, loader.stats().samples, (model.weight.item(), outside.weight.item(), amp.dtype)


@pytest.mark.slow
def test_ranks_start_alike_and_an_evaluation_gets_no_padding():
    seen, counts, weights = zip(*on_ranks(3, evaluate_on_the_training_loader), strict=True)
    assert (seen, counts, len(set(weights))) == (([0, 1, 6], [2, 3], [4, 5]), (2, 2, 2), 1)


def test_training_on_micro_batches_that_make_no_update_is_refused():
    model, loader = (
        nn.Linear(3, 1),
        dlrt.DataLoader(samples(9), global_batch_size=4, micro_batch_size=2),
    )
    with pytest.raises(RuntimeError, match="was not given it as loader="):
        for (x,) in loader:
            model(x).sum().backward()


def test_gradients_are_added_along_a_tree_that_never_changes():
    values = torch.tensor([1e8, 3, -1e8, 5, 2, 1, 9]) * 7
    model = nn.Linear(1, 1, bias=False)
    loader = dlrt.DataLoader(Tensors(values), global_batch_size=7, micro_batch_size=1, seed=1)
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters(), 0), loader=loader)
    drawn = [(torch.initial_seed(), amp.backward(model(x).sum()))[0] for (x,) in loader]
    a, b, c, d, e, f, g = values * torch.tensor(1 / 7)
    assert model.weight.grad == ((a + b) + (c + d)) + ((e + f) + g) != a + b + c + d + e + f + g
    assert len(set(drawn)) == 7 and drawn[0] == 16017805713957128367


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_the_ranks_get_each_micro_batch_once(ranks):
    def shares(rank):
        loader = dlrt.DataLoader(
            Tensors(torch.arange(21)),
            global_batch_size=9,
            micro_batch_size=2,
            pad=False,
            rank=rank,
            world_size=ranks,
            num_workers=1,
        )
        batches = [x.tolist() for (x,) in loader]
        assert len(batches) == len(loader)
        return batches

    cuts = [0, 2, 4, 6, 8, 9, 11, 13, 15, 17, 18, 20, 21]
    expected = [list(range(*pair)) for pair in itertools.pairwise(cuts)]
    assert sorted(itertools.chain(*map(shares, range(ranks)))) == expected


@pytest.mark.parametrize("looks_at", [1, 2, 3])
def test_a_look_at_the_next_micro_batch_changes_nothing(looks_at):
    def batches(looks_at):
        sampler = torch.utils.data.RandomSampler(
            range(8), generator=torch.Generator().manual_seed(0)
        )
        loader = dlrt.DataLoader(
            range(8), sampler=sampler, global_batch_size=4, micro_batch_size=2, seed=0
        )
        seen = []
        for batch in loader:
            seen.append(batch.tolist())
            if len(seen) == looks_at:
                assert loader.peek().tolist() == straight[looks_at]
        return seen

    straight = batches(None)
    assert batches(looks_at) == straight


def test_too_many_ranks_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"Run on at most 3\. For more, lower micro_batch_size"):
        dlrt.DataLoader(samples(9), global_batch_size=6, micro_batch_size=2, rank=0, world_size=4)


def test_loops_whose_result_would_depend_on_the_ranks_are_refused(tmp_path):
    state, learn = job()
    batches = iter(state["loader"])
    learn(x := next(batches)[0])
    with pytest.raises(ValueError, match="needs a new micro-batch"):
        learn(x)
    with pytest.raises(ValueError, match="cannot end"):
        state["amp"].flush()
    refused = pytest.raises(dlrt.CheckpointError, match="only after an update")
    with refused, dlrt.CheckpointManager(tmp_path, state) as checkpoints:
        checkpoints.step()
    next(batches)
    with pytest.raises(ValueError, match="no prefetching wrapper"):
        learn(next(batches)[0])
    assert sum(learn(x) for (x,) in state["loader"]) == 2


def test_settings_that_cannot_be_exact_are_refused():
    model = nn.Sequential(nn.Linear(2, 2))
    optimizer, given = torch.optim.SGD(model.parameters()), dict(global_batch_size=4)
    for options, loading, words in [
        ({}, given, "needs a global_batch_size and a micro_batch_size"),
        (dict(accumulate=2), given | dict(micro_batch_size=2), "accumulate cannot"),
        ({}, given | dict(micro_batch_size=2, pad=False), "pad=False"),
        ({}, given | dict(micro_batch_size=2, rank=1, world_size=2), "for rank 1 of 2"),
        ({}, dict(micro_batch_size=2), "needs a global_batch_size"),
    ]:
        with pytest.raises(ValueError, match=words):
            loader = dlrt.DataLoader(samples(9), **loading)
            dlrt.MixedPrecision(model, optimizer, loader=loader, **options)
    loader = dlrt.DataLoader(samples(9), micro_batch_size=2, **given)
    model.register_buffer("late", None)
    amp = dlrt.MixedPrecision(model, optimizer, loader=loader)
    (model.late,) = next(iter(loader))
    with pytest.raises(ValueError, match="a buffer that was None"):
        amp.backward(model(torch.ones(2)).sum())
    for layer in (nn.SyncBatchNorm(2), nn.LazyLinear(2), nn.Embedding(2, 2, max_norm=1)):
        with pytest.raises(ValueError, match="With loader="):
            dlrt.MixedPrecision(layer, optimizer, loader=loader)
