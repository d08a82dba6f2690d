import contextlib
import json
import os
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import dlrt
from helpers import ROOT, assert_same, restore, save
from launching import on_ranks

pytestmark = pytest.mark.slow


class Network(nn.Module):
    """It has a tie, and tensors with fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(301, 64)
        self.block = nn.Sequential(nn.Linear(64, 1), nn.Tanh(), nn.Linear(1, 64), nn.LayerNorm(64))
        self.head = nn.Linear(64, 301, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        x = self.tokens(tokens)
        return self.head(x + self.block(x)) / 8


def spread(kind, seed=0, **ddp_options):
    torch.manual_seed(seed)
    model, options = Network(), dict(lr=0.01)
    if kind in ("fsdp", "hsdp"):
        shape, names = (
            ((2, 2), ("copies", "shards")) if kind == "hsdp" else ((dist.get_world_size(),), None)
        )
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in (model.block, model):
            fully_shard(module, mesh=mesh)
    elif kind != "plain":
        model = DistributedDataParallel(model, **ddp_options)
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **options)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    tokens = torch.randint(301, (200, 2), generator=torch.Generator().manual_seed(0))
    return dict(
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        amp=dlrt.MixedPrecision(model, optimizer, scheduler=scheduler, accumulate=2, clip_norm=0.5),
        loader=dlrt.DataLoader(dlrt.data.Tensors(*tokens.T), global_batch_size=10, shuffle=True),
    )


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def everything(state):
    """The weights and moments in full, by the parameters' positions."""
    state["model"].state_dict()  # Makes FSDP show its shards.
    parameters, optimizer = list(state["model"].parameters()), state["optimizer"]
    held = getattr(optimizer, "optim", optimizer).state
    own = {
        i: {k: whole(v) for k, v in held[p].items()} for i, p in enumerate(parameters) if p in held
    }
    moments = [own]
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        moments *= dist.get_world_size()
        dist.all_gather_object(moments, own)
        assert sum(map(len, moments)) in (0, len(parameters))
    merged = {i: entry for each in moments for i, entry in each.items()}
    return list(map(whole, parameters)), merged, optimizer.param_groups[0]["lr"]


def train_until(run, kind, last, seed=0, ddp_options=None):
    """A step is a micro-batch here, so that a save can fall inside a window."""
    warnings.filterwarnings("ignore", "(?s).*different set-up")
    state, losses = spread(kind, seed, **(ddp_options or {})), []
    with dlrt.CheckpointManager(run, state, max_steps=last) as checkpoints:
        checkpoints.restore()
        restored, batches = everything(state), iter(state["loader"])
        while not checkpoints.done:
            x, y = next(batches)
            loss = nn.functional.cross_entropy(state["model"](x), y)
            state["amp"].backward(loss, weight=len(x))
            losses.append(loss.item() * len(x))
            with torch.no_grad():
                state["model"](x)  # An evaluation, after which FSDP holds whole copies.
            checkpoints.step()
    return restored, everything(state), losses


def total_losses(results):
    return torch.tensor([losses for _, _, losses in results]).sum(0)


@pytest.mark.parametrize("kind", ["ddp", "zero", "fsdp"])
def test_a_save_on_two_ranks_goes_on_on_one_and_on_three(tmp_path, kind):
    straight = on_ranks(2, train_until, tmp_path / "straight", kind, 8)
    _, saved, _ = on_ranks(2, train_until, tmp_path / "run", kind, 4)[0]
    for size in (1, 3):
        run = shutil.copytree(tmp_path / "run", tmp_path / str(size))
        if size == 1:
            results = [train_until(run, "plain", 8, seed=1)]
        else:
            results = on_ranks(size, train_until, run, kind, 8, 1)
        for restored, _, _ in results:
            assert_same(restored, saved)
        torch.testing.assert_close(total_losses(results), total_losses(straight)[4:])


def straight_and_resumed(folder, kind, options):
    expected = train_until(folder / "straight", kind, 8, 0, options)[1]
    train_until(folder / "run", kind, 3, 0, options)
    train_until(folder / "run", kind, 4, 1, options)
    assert_same(train_until(folder / "run", kind, 8, 2, options)[1], expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ddp", dict(bucket_cap_mb=0.001, gradient_as_bucket_view=True)),
        ("ddp", dict(find_unused_parameters=True)),
        ("zero", {}),
        ("hsdp", {}),
    ],
)
def test_four_ranks_resume_to_the_same_bits_from_inside_a_window_too(tmp_path, kind, options):
    on_ranks(4, straight_and_resumed, tmp_path, kind, options)


def test_one_process_goes_on_sharded(run):
    _, saved, _ = train_until(run, "plain", 3)
    assert_same(on_ranks(2, train_until, run, "fsdp", 3, 1)[0][0], saved)


def one_window(run, kind, micro_batches):
    warnings.filterwarnings("ignore", "(?s).*different set-up")
    state = spread(kind)
    with dlrt.CheckpointManager(run, state) as checkpoints:
        checkpoints.restore()
        for _, (x, y) in zip(range(micro_batches), state["loader"], strict=False):
            state["amp"].backward(nn.functional.cross_entropy(state["model"](x), y))
            checkpoints.save()
    return everything(state)[1]


def test_the_open_window_of_one_process_is_finished_under_ddp(run, tmp_path):
    assert not one_window(run, "plain", 1)
    moments = on_ranks(2, one_window, run, "ddp", 1)[0]
    torch.testing.assert_close(moments, one_window(tmp_path / "straight", "plain", 2))


@contextlib.contextmanager
def warnings_heard():
    """Gives a function that returns the text of those so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: "".join(str(warning.message) for warning in caught)


def warn_of_the_order(run):
    plain = Network()
    with warnings_heard() as heard:
        for model in (plain, DistributedDataParallel(plain, static_graph=True)):
            dlrt.CheckpointManager(run, dict(model=model)).close()
    return heard()


def test_where_the_order_of_sums_cannot_be_fixed_the_remedy_is_given(run):
    text = on_ranks(3, warn_of_the_order, run)[0]
    assert "put that wrapper in the state" in text and "Turn static_graph off" in text


def save_replicas(run):
    torch.manual_seed(0)
    return save(run, dict(big=torch.randn(1000, 300), small=torch.randn(7)))


def test_replicated_state_is_written_once_in_even_shares(run):
    path = on_ranks(3, save_replicas, run)[0]
    parts = [
        json.loads((path / f"rank-{rank}.json").read_text())["checkpoint"] for rank in range(3)
    ]
    shares = [
        sum(t["chunks"][0]["bytes"] for t in part["tensors"] if t["name"] in ("big", "small"))
        for part in parts
    ]
    assert sum(shares) == 4 * (300_000 + 7)
    assert max(shares) - min(shares) <= 2 * 1200  # A row at each end.


class Average:
    """An object that dlrt knows nothing of, with a tensor cut by columns."""

    def __init__(self, value):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.value = distribute_tensor(value, mesh, [Shard(1)])

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def save_columns(run, steps):
    average = Average(torch.zeros(5, 8))
    with dlrt.CheckpointManager(run, dict(average=average), keep_last=2) as checkpoints:
        for step in steps:
            average.value = Average(torch.arange(40.0).view(5, 8) + step).value
            checkpoints.save(step)


def restore_columns(run):
    average = Average(torch.zeros(5, 8))
    with warnings_heard() as heard:
        step = restore(run, dict(average=average))
    assert average.value.placements == (Shard(1),)
    assert average.value.full_tensor().equal(torch.arange(40.0).view(5, 8) + step)
    return step, heard()


@pytest.mark.parametrize(
    "victim", ["rank-1.state.safetensors", "rank-1.json", "rank-1.safetensors"]
)
def test_all_ranks_fall_back_when_one_finds_damage(run, victim):
    on_ranks(2, save_columns, run, [1, 2, 3])
    assert sorted(path.name for path in run.glob("*step*")) == [
        "step-00000002.1.2",
        "step-00000003.1.3",
    ]
    path = run / "step-00000003.1.3" / victim
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    (step, warning), (other, _) = on_ranks(2, restore_columns, run)
    assert step == other == 2
    assert "on rank 1" in warning and victim in warning


def restore_from_own_copy(runs):
    return restore_columns(runs[dist.get_rank()])[0]


def test_each_rank_reads_only_the_parts_that_hold_its_shard(tmp_path):
    on_ranks(4, save_columns, tmp_path / "run", [1])
    runs = [
        shutil.copytree(
            tmp_path / "run", tmp_path / str(rank), ignore=shutil.ignore_patterns(*others)
        )
        for rank, others in enumerate([["rank-[23].*"], ["rank-0.*", "rank-1.state.*"]])
    ]
    assert on_ranks(2, restore_from_own_copy, runs) == [1, 1]


def save_values(run, values, marked):
    entry = dict(values[dist.get_rank()])
    with warnings_heard() as heard:
        try:
            save(run, dict(notes=dlrt.PerRank(entry) if marked else entry))
        except dlrt.CheckpointError as error:
            return str(error)
    return heard()


def test_plain_values_that_differ_between_ranks_are_an_error_that_names_them(run):
    for message in on_ranks(
        2, save_values, run, [dict(a=1, loss=0.5), dict(a=1, loss=0.25)], False
    ):
        assert "notes/loss: 0.5 vs. 0.25" in message and "dlrt.PerRank" in message
    assert not list(run.glob("*step*"))


def test_so_is_a_tensor_that_differs_between_ranks(run):
    values = [dict(loss=torch.tensor(0.5)), dict(loss=torch.tensor(0.25))]
    for message in on_ranks(2, save_values, run, values, False):
        assert "notes/loss" in message and "dlrt.PerRank" in message


def restore_own(run):
    notes = dict(fresh=True)
    with warnings_heard() as heard:
        restore(run, dict(notes=dlrt.PerRank(notes)))
    return notes, "did not restore" in heard()


def test_each_rank_gets_its_own_back_and_a_new_rank_keeps_what_it_has(run):
    values = [dict(loss=0.5), dict(seen=[torch.ones(2)])]
    assert on_ranks(2, save_values, run, values, True) == ["", ""]
    fresh = dict(fresh=True)  # A key that the script has added since.
    expected = [(values[0] | fresh, False), (values[1] | fresh, False), (fresh, True)]
    assert_same(on_ranks(3, restore_own, run), expected)


def step_in_own_directory(folder):
    dlrt.init(timeout=4)
    checkpoints = dlrt.CheckpointManager(folder / os.environ["RANK"], dict(x=torch.ones(1)))
    with pytest.raises(dlrt.CheckpointError, match="the ranks do not share"):
        checkpoints.step()


def test_a_directory_that_is_not_shared_is_an_error_at_the_first_step(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / ".generation-1").touch()  # As an earlier run on that node would leave.
    on_ranks(2, step_in_own_directory, tmp_path, init=False)


def test_a_version_2_checkpoint_opens():
    state = dict(model=nn.BatchNorm1d(3), shard=torch.zeros(5, 8), notes={})
    with pytest.warns(UserWarning, match="ranks was 2"):
        assert restore(ROOT / "tests/formats/2", state) == 7
    assert state["shard"].equal(torch.arange(40.0).view(5, 8))
    assert state["model"].running_mean.tolist() == [10, 10, 10]
    assert state["notes"] == {"rank": 0}
    others = dlrt._C.read_checkpoint(ROOT / "tests/formats/2")["ranks"]
    assert others[1][0].tolist() == [11, 11, 11] and others[1][-1] == {"rank": 1}


def write_foreign_checkpoints(folder):
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file
    from torch.distributed.checkpoint.state_dict import get_state_dict

    state = spread("fsdp")
    state["model"](torch.arange(5)).sum().backward()
    state["optimizer"].step()
    weights, moments = get_state_dict(state["model"], state["optimizer"])
    dcp.save(dict(model=weights, optimizer=moments), checkpoint_id=folder / "dcp")
    weights = {key: whole(each) for key, each in weights.items() if key != "head.weight"}
    if dist.get_rank() == 0:
        save_file(weights, folder / "a.safetensors")
    return everything(state)


def start_from(run, source, kind):
    state = spread(kind, seed=1)
    restore(run, {name: state[name] for name in ("model", "optimizer")}, source=source)
    return everything(state)


def test_a_sharded_model_starts_from_dcp_or_safetensors_on_other_ranks(run, tmp_path):
    saved, _ = on_ranks(2, write_foreign_checkpoints, tmp_path)
    for kind in ("fsdp", "zero"):
        for loaded in on_ranks(3, start_from, run, tmp_path / "dcp", kind):
            assert_same(loaded, saved)
    for weights, moments, _ in on_ranks(3, start_from, run, tmp_path / "a.safetensors", "fsdp"):
        assert_same((weights, moments), (saved[0], {}))
