"""Trains slowly if it starts afresh with $SLOW set, and writes each rank's weights to the cwd."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import dlrt

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoints")
parser.add_argument("--mirror")
args = parser.parse_args()

world = dlrt.init(timeout=60)
torch.manual_seed(world.rank)
weights = torch.zeros(16)
watcher = dlrt.SpotWatcher(endpoint=os.environ.get("MOCK_METADATA"), interval=0.05)
state = {"weights": weights}
with dlrt.CheckpointManager(args.checkpoints, state, mirror=args.mirror, watcher=watcher) as run:
    run.restore()
    first = run.current_step
    for step in range(first, 200):
        update = (weights + torch.randn(16)).sin()
        dist.all_reduce(update)
        weights += update
        run.step()
        if step == 3:
            Path("training").touch()
        if "SLOW" in os.environ and first == 0:
            time.sleep(0.1)
torch.save((first, weights), f"result-{world.rank}.pt")
