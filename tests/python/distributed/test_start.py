import os
import time

import pytest
import torch
import torch.distributed as dist

import dlrt
from helpers import save
from launching import on_ranks

pytestmark = pytest.mark.slow


def start_under(names):
    rank, size = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")
    os.environ.update(zip(names, [rank, size, rank, "0"], strict=False))
    del os.environ["OMP_NUM_THREADS"]
    world = dlrt.init()
    total = torch.tensor(world.rank + 1)
    dist.all_reduce(total)
    assert dlrt.init() == world
    return world.rank, world.size, world.local_rank, total.item(), torch.get_num_threads()


def cores():
    del os.environ["OMP_NUM_THREADS"]
    dlrt.init()
    return torch.get_num_threads()


@pytest.mark.parametrize(
    "names",
    [
        ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_STEP_ID"],
        ["HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK"],
    ],
    ids=["srun", "horovodrun"],
)
def test_a_launchers_variables_give_a_group_whose_ranks_share_the_cores(names):
    threads = max(on_ranks(1, cores, init=False)[0] // 2, 1)
    results = on_ranks(2, start_under, names, init=False)
    assert results == [(0, 2, 0, 3, threads), (1, 2, 1, 3, threads)]


def refusal(variable, values, options):
    rank = int(os.environ["RANK"])
    if values[rank] == "absent":
        return None
    os.environ[variable] = values[rank]
    start = time.monotonic()
    with pytest.raises(RuntimeError) as caught:
        dlrt.init(**options[rank])
    assert not dist.is_initialized() and time.monotonic() - start < 30
    return str(caught.value)


def test_all_ranks_are_told_all_that_stops_nccl():
    nccl = [dict(backend="nccl")] * 2
    for message in on_ranks(2, refusal, "NCCL_PROTO", ["LL", "Simple"], nccl, init=False):
        assert "NCCL_PROTO is LL on rank 0, and Simple on rank 1" in message
        assert "has 0 GPU(s) for ranks 0-1" in message


def test_a_missing_rank_is_named_within_the_shortest_timeout():
    timeouts = [dict(timeout=100), {}, dict(timeout=3)]
    messages = on_ranks(3, refusal, "UNUSED", ["", "absent", ""], timeouts, init=False)
    assert all("rank 1 of 3 did not join" in message for message in messages[::2])


def test_a_missing_rank_zero_is_named():
    _, message = on_ranks(2, refusal, "UNUSED", ["absent", ""], [dict(timeout=0.5)] * 2, init=False)
    assert "cannot reach rank 0's store at 127.0.0.1" in message


def adopt(run, init_method):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method, rank=rank, world_size=2)
    with dlrt.CheckpointManager(run, dict(own=dlrt.PerRank(torch.tensor(rank)))) as checkpoints:
        world = dlrt.init()
        checkpoints.step()
    return world.rank, world.size, checkpoints.steps()


@pytest.mark.parametrize("store", ["env://", "file://{}/store"])
def test_a_group_that_the_script_made_is_adopted(tmp_path, store):
    results = on_ranks(2, adopt, tmp_path / "run", store.format(tmp_path), init=False)
    assert results == [(0, 2, [1]), (1, 2, [1])]


def use_alone(folder):
    dlrt._world._ROLL_CALL_SECONDS = 1
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if rank == 0:
        with pytest.warns(UserWarning, match="works alone"):
            save(folder / "only", dict(rank=dict(rank=rank)))
    dist.barrier()
    dlrt._world._ROLL_CALL_SECONDS = 60
    save(folder / str(rank), dict(rank=dict(rank=rank)))


def test_without_init_a_manager_may_be_on_one_rank_or_in_a_directory_for_each(tmp_path):
    on_ranks(2, use_alone, tmp_path, init=False)
    for name, rank in [("only", 0), ("0", 0), ("1", 1)]:
        assert dlrt._C.read_checkpoint(tmp_path / name) == dict(
            step=1, state=dict(rank=dict(rank=rank))
        )


def without_a_launcher():
    del os.environ["WORLD_SIZE"]
    dlrt.init()
    before = dist.is_initialized()
    return before, dlrt.init(backend="gloo").size, dist.is_initialized()


def test_one_process_gets_a_group_from_a_launcher_or_by_naming_a_backend():
    assert on_ranks(1, without_a_launcher, init=False) == [(False, 1, True)]
    assert on_ranks(1, has_group) == [True]


def has_group():
    return dist.is_initialized()


@pytest.mark.parametrize("options", [dict(backend="mpi"), dict(timeout=0), dict(timeout="1")])
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        dlrt.init(**options)
