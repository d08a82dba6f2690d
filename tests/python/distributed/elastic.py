"""A script for a job whose nodes come and go. Files in a folder steer it."""

import sys
import time
from pathlib import Path

import torch
from torch import nn

import dlrt
from dlrt.testing import MetadataServer

folder, node = Path(sys.argv[1]), sys.argv[2]
world = dlrt.init(timeout=60)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1))
samples = dlrt.data.Tensors(torch.randn(100, 8))
loader = dlrt.DataLoader(samples, global_batch_size=16, micro_batch_size=4, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters())
amp = dlrt.MixedPrecision(model, optimizer, loader=loader)

with (
    MetadataServer() as metadata,
    dlrt.CheckpointManager(
        folder / node,
        dict(model=model, optimizer=optimizer, amp=amp, loader=loader),
        mirror=folder / "mirror",
        every_steps=10,
        watcher=dlrt.SpotWatcher(endpoint=metadata.endpoint, interval=0.1),
    ) as checkpoints,
):
    checkpoints.restore()
    for _ in range(loader.epoch, 40):
        for (x,) in loader:
            if not amp.backward((model(x) - x[:, :1]).square().mean()):
                continue
            if world.rank == 0:
                with (folder / "steps").open("a") as log:
                    print(checkpoints.current_step + 1, world.size, file=log)
            if (folder / f"notice-{node}").exists():
                metadata.interrupt()
            time.sleep(0 if (folder / "hurry").exists() else 0.2)
            checkpoints.step()
