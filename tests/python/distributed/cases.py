"""What two ranks must get right. The tests run each alone, and as a script it runs them all."""

import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dlrt
from helpers import assert_same, eventually, seed_everything, small_model, snapshot, status, train


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def ddp_state():
    model = DistributedDataParallel(small_model())
    return dict(model=model, optimizer=torch.optim.AdamW(model.parameters()))


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def each_rank_gets_its_own_random_state_and_statistics_back(run):
    seed_everything(dist.get_rank())
    state = ddp_state()
    train(state, 3)
    with dlrt.CheckpointManager(run, state) as checkpoints:
        checkpoints.save(3)
    expected = snapshot(state), draws()
    first, second = gathered((state["model"].module[1].running_mean.tolist(), expected[1]))
    assert first[0] != second[0] and first[1] != second[1]

    seed_everything(9)
    state = ddp_state()
    with dlrt.CheckpointManager(run, state) as checkpoints:
        assert checkpoints.restore() == 3
    assert_same((snapshot(state), draws()), expected)


def one_commits_and_both_succeed_when_one_sees_the_directory_late(run):
    view = run.with_name(run.name + "-view")

    def appear_late():
        dist.barrier()
        if dist.get_rank() == 1:
            view.unlink(missing_ok=True)
            threading.Timer(0.5, view.symlink_to, [run]).start()

    state = dict(weights=torch.ones(100_000))
    for expected in (0, 1):
        appear_late()
        with dlrt.CheckpointManager([run, view][dist.get_rank()], state) as checkpoints:
            assert checkpoints.restore() == expected
            checkpoints.step()
    assert sorted(path.name for path in run.glob("*step*")) == [
        "step-00000001.1.1",
        "step-00000002.2.1",
    ]


def a_notice_to_one_rank_stops_both_at_the_same_step(run):
    rank, state = dist.get_rank(), ddp_state()
    with dlrt.testing.MetadataServer() as server:
        watcher = dlrt.SpotWatcher(endpoint=server.endpoint, interval=0.01)
        checkpoints = dlrt.CheckpointManager(run, state, watcher=watcher)
        with pytest.raises(dlrt.Preempted), watcher, checkpoints:
            while True:
                train(state)
                time.sleep(0.02 * ((checkpoints.current_step + rank) % 3))
                checkpoints.step()
                if rank == 1 and checkpoints.current_step == 4:
                    server.interrupt()
    assert gathered(checkpoints.current_step) == checkpoints.steps() * 2
    assert (watcher.notice.kind, status(run)) == ("interruption", "preempted")
    return checkpoints.current_step


def weights_give_the_gradient_of_one_batch_of_all_ranks(_):
    torch.manual_seed(0)
    model, x = nn.Linear(3, 1).double(), torch.randn(17, 3, dtype=torch.float64)
    expected = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
    wrapped = DistributedDataParallel(model)
    amp = dlrt.MixedPrecision(wrapped, torch.optim.SGD(model.parameters(), 0), accumulate=2)
    for part in x.split([1, 9, 5, 2])[2 * dist.get_rank() :][:2]:
        amp.backward(wrapped(part).square().mean(), weight=len(part))
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))


def a_dead_peer_is_named_before_the_deadline(run, death=signal.SIGSTOP):
    """By default it only freezes, as a lost host does, since a launcher would end the others."""
    peer = gathered(os.getpid())[1]
    watcher = dlrt.SpotWatcher(grace=6)
    checkpoints = dlrt.CheckpointManager(run, dict(x=torch.ones(1)), watcher=watcher)
    checkpoints.save(1).wait()
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(peer, death)
        return
    stat = Path(f"/proc/{peer}/stat")
    eventually(lambda: not stat.exists() or stat.read_text().rpartition(") ")[2][0] in "TZ")
    watcher.trigger()
    try:
        with pytest.raises(dlrt.CheckpointError, match="no answer from rank 1"):
            checkpoints.step()
        assert time.time() < watcher.notice.deadline
    finally:
        if death == signal.SIGSTOP:
            os.kill(peer, signal.SIGCONT)
    alone = dlrt.CheckpointManager(run, dict(x=torch.zeros(1)), distributed=False)
    with pytest.warns(UserWarning, match="ranks was 2"):
        assert alone.restore() == 1


def a_rank_that_never_starts_is_named(given_up):
    if os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "0":
        with pytest.raises(RuntimeError, match="rank 1 of 2 did not join within"):
            dlrt.init(timeout=0.5)
        given_up.touch()
    eventually(given_up.exists, 60)


AFTER_INIT = [
    each_rank_gets_its_own_random_state_and_statistics_back,
    one_commits_and_both_succeed_when_one_sees_the_directory_late,
    a_notice_to_one_rank_stops_both_at_the_same_step,
    weights_give_the_gradient_of_one_batch_of_all_ranks,
    a_dead_peer_is_named_before_the_deadline,
]

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    a_rank_that_never_starts_is_named(folder / "given up")
    world = dlrt.init()
    for case in AFTER_INIT:
        case(folder / case.__name__)
    (folder / f"passed {world.rank}").write_text(f"{world.local_rank} {torch.get_num_threads()}")
