"""Hears a notice and crashes at its first start, and must know nothing of that at its second."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import dlrt
from helpers import eventually

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
if is_restart and rank == 0:
    eventually((folder / "back").exists, 60)
    time.sleep(1)  # The other rank is now looking at what the first start left in the store.
elif is_restart:
    (folder / "back").touch()

dlrt.init()
total = torch.ones(())
watcher = dlrt.SpotWatcher(signals=[])
checkpoints = dlrt.CheckpointManager(folder / "run", dict(total=total), watcher=watcher)
checkpoints.restore()
for _ in range(3):
    dist.all_reduce(total)
    checkpoints.step()
checkpoints.save().wait()
if is_restart:
    (folder / f"ended {rank}").write_text(f"{total.item()} {watcher.notice}")
    checkpoints.close()
elif rank == 0:
    watcher.trigger()
    time.sleep(60)
else:
    eventually(lambda: watcher.notice)
    os._exit(1)
