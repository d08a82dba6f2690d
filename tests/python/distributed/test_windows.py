"""An open accumulation window, resumed on other ranks than those that saved it."""

import itertools
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import dlrt
from helpers import restore, save
from launching import on_ranks

pytestmark = pytest.mark.slow

KINDS = ("ddp", "fsdp")
# Whether the micro-batches have weights, and the precision.
FORMS = ((False, torch.float32), (True, torch.float32), (True, torch.float16))


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def build(kind, dtype):
    """One layer has fewer rows than there are ranks."""
    warnings.filterwarnings("ignore", "(?s).*different set-up")
    torch.manual_seed(0)
    model, size = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)), place()[1]
    if size > 1 and kind == "ddp":
        model = DistributedDataParallel(model)
    elif size > 1:
        shape, names = ((2, 2), ("copies", "shards")) if kind == "hsdp" else ((size,), None)
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return dict(model=model, amp=dlrt.MixedPrecision(model, optimizer, dtype=dtype, accumulate=3))


def feed(state, batch, weighted):
    """Weighted micro-batches are split unevenly."""
    rank, size = place()
    rows = torch.randn(
        7 + batch * 3 if weighted else 12, 3, generator=torch.Generator().manual_seed(batch)
    )[rank::size]
    loss = state["model"](rows).square().mean()
    state["amp"].backward(loss, weight=len(rows) if weighted else None)


def gradients(state):
    found = (parameter.grad for parameter in state["model"].parameters())
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in found]


def expected(batches, weighted):
    state = build("plain", torch.float32)
    for batch in range(batches):
        feed(state, batch, weighted)
    state["amp"].flush()
    return gradients(state)


def save_windows(folder, kinds, with_offsets=True):
    if not with_offsets:
        dlrt._parallel._box = lambda parameter: None
    for kind, (weighted, dtype) in itertools.product(kinds, FORMS):
        state = build(kind, dtype)
        for batch in range(2):
            feed(state, batch, weighted)
        save(folder / f"{kind}-{weighted}-{dtype}", state)


def finish_windows(folder, kinds):
    found = []
    for saved, kind, (weighted, dtype), batches in itertools.product(kinds, KINDS, FORMS, (2, 3)):
        state = build(kind, dtype)
        restore(folder / f"{saved}-{weighted}-{dtype}", state)
        if batches == 3:
            feed(state, 2, weighted)
        else:
            assert state["amp"].flush()
        found.append((batches, weighted, gradients(state)))
    return found


def on(size, function, *args):
    return [function(*args)] if size == 1 else on_ranks(size, function, *args)


def check(results):
    for batches, weighted, found in itertools.chain(*results):
        torch.testing.assert_close(found, expected(batches, weighted))


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (2, 2), (2, 3), (3, 2)])
def test_an_open_window_goes_on_with_other_ranks_and_another_sharding(tmp_path, before, after):
    on(before, save_windows, tmp_path, KINDS)
    check(on(after, finish_windows, tmp_path, KINDS))


@pytest.mark.parametrize("with_offsets", [True, False])
def test_replicated_shards_count_once_even_if_saved_with_no_offsets(tmp_path, with_offsets):
    on(4, save_windows, tmp_path, ["fsdp", "hsdp"], with_offsets)
    check(on(2, finish_windows, tmp_path, ["fsdp", "hsdp"]))


def save_again(source, target):
    state = build("ddp", torch.float32)
    restore(source, state)
    save(target, state)


def test_a_window_survives_two_changes_in_a_row(tmp_path):
    on(3, save_windows, tmp_path, ["ddp"])
    for run in list(tmp_path.iterdir()):
        on(2, save_again, run, tmp_path / "again")
        shutil.rmtree(run)
        (tmp_path / "again").rename(run)
    check(on(1, finish_windows, tmp_path, ["ddp"]))


def embedding():
    warnings.filterwarnings("ignore", "(?s).*different set-up")
    model = nn.Embedding(4, 1, sparse=True)
    model = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters())
    return dict(model=model, amp=dlrt.MixedPrecision(model, optimizer, accumulate=2))


def save_sparse(run):
    state = embedding()
    state["amp"].backward(state["model"](torch.tensor([dist.get_rank(), 3])).sum())
    save(run, state)
    return state["amp"].state_dict()


def test_sparse_gradients_are_merged_and_one_ranks_state_alone_is_not_taken_for_all(run):
    alone = on_ranks(2, save_sparse, run)[0]
    state = embedding()
    restore(run, state)
    assert state["amp"].flush()
    assert state["model"].weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 1]
    with pytest.warns(UserWarning, match="were dropped. They were saved on"):
        state["amp"].load_state_dict(alone)
    assert not state["amp"].flush()


def skip_together(kind):
    warnings.filterwarnings("ignore", "an optimizer update was skipped")
    state = build(kind, torch.bfloat16)
    bias = list(state["model"].parameters())[1]
    for batch in range(3):
        feed(state, batch, weighted=False)
    for _ in range(2):
        feed(state, 0, weighted=False)
    loss = state["model"](torch.ones(2, 3)).mean()
    if dist.get_rank() == 0:
        # Under FSDP, this element ends up in rank 1's shard alone.
        layer = getattr(state["model"], "module", state["model"])[0]
        layer.bias.register_hook(lambda each: each.index_fill(0, torch.tensor(4), torch.nan))
    before = bias.detach().clone()
    state["amp"].backward(loss)
    return state["amp"].skipped_steps, bool(bias.equal(before))


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_on_one_rank_makes_every_rank_skip_in_bf16(kind):
    assert on_ranks(2, skip_together, kind) == [(1, True)] * 2
