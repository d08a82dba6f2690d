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
from cases import a_notice_to_one_rank_stops_both_at_the_same_step

import dlrt
from helpers import eventually


def refuse_bad_interfaces():
    for setting, why in [("eth0", "matches none"), ("^docker0", "NCCL would use lo")]:
        os.environ["NCCL_SOCKET_IFNAME"] = setting
        with pytest.raises(RuntimeError, match=f"On ranks 0-1: .*{why}.* set it to ens6"):
            dlrt.init(backend="nccl")


def name_the_peer_behind_a_cut_link(run, rank):
    watcher = dlrt.SpotWatcher(grace=6)
    checkpoints = dlrt.CheckpointManager(run, dict(x=torch.ones(1)), watcher=watcher)
    checkpoints.save(1).wait()
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)
        subprocess.run(["ip", "link", "set", "ens6", "down"], check=True)
        (run / "cut").touch()
    eventually((run / "cut").exists)
    watcher.trigger()
    with pytest.raises(dlrt.CheckpointError, match=f"no answer from rank {1 - rank}"):
        checkpoints.step()
    assert time.time() < watcher.notice.deadline


folder, rank = Path(sys.argv[1]), int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
try:
    refuse_bad_interfaces()
    dlrt.init()
    result = f"stopped at {a_notice_to_one_rank_stops_both_at_the_same_step(folder / 'run')}"
    name_the_peer_behind_a_cut_link(folder / "cut", rank)
except BaseException:
    result = traceback.format_exc()
(folder / f"result {rank}").write_text(result)
