"""One rank on each of two hosts, whose interfaces are lo, docker0 and ens6."""

import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dlrt
from helpers import small_model, status, train


def refuse_bad_interfaces():
    for setting, why in [("eth0", "matches none"), ("^docker0", "NCCL would use lo")]:
        os.environ["NCCL_SOCKET_IFNAME"] = setting
        with pytest.raises(RuntimeError, match=f"On ranks 0-1: .*{why}.* set it to ens6"):
            dlrt.init(backend="nccl")


def stop_together(run, rank):
    model = torch.nn.parallel.DistributedDataParallel(small_model())
    state = dict(model=model, optimizer=torch.optim.AdamW(model.parameters()))
    with dlrt.testing.MetadataServer() as server:
        watcher = dlrt.SpotWatcher(endpoint=server.endpoint, interval=0.01)
        checkpoints = dlrt.CheckpointManager(run, state, watcher=watcher)
        with pytest.raises(dlrt.Preempted), watcher, checkpoints:
            while True:
                train(state)
                checkpoints.step()
                if rank == 1 and checkpoints.current_step == 5:
                    server.interrupt()
    assert (checkpoints.steps(), status(run)) == ([checkpoints.current_step], "preempted")
    return checkpoints.current_step


def name_the_peer_behind_a_cut_link(run, rank):
    watcher = dlrt.SpotWatcher(grace=6)
    checkpoints = dlrt.CheckpointManager(run, dict(x=torch.ones(1)), watcher=watcher)
    checkpoints.save(1).wait()
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)
        subprocess.run(["ip", "link", "set", "ens6", "down"], check=True)
        (run / "cut").touch()
    while not (run / "cut").exists():
        time.sleep(0.01)
    watcher.trigger()
    with pytest.raises(dlrt.CheckpointError, match=f"no answer from rank {1 - rank}"):
        checkpoints.step()
    assert time.time() < watcher.notice.deadline


folder, rank = Path(sys.argv[1]), int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
try:
    refuse_bad_interfaces()
    dlrt.init()
    result = f"stopped at {stop_together(folder / 'run', rank)}"
    name_the_peer_behind_a_cut_link(folder / "cut", rank)
except BaseException:
    result = traceback.format_exc()
(folder / f"result {rank}").write_text(result)
