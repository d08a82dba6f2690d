"""An ordinary script, which names no mirror. It makes way for what its test has planned."""

import sys
import time
from pathlib import Path

import torch

import dlrt

plans = Path(sys.argv[1])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
state = dict(model=model, optimizer=optimizer)
watcher, meter = dlrt.SpotWatcher(interval=0.1), dlrt.Meter("runs/a")
with dlrt.CheckpointManager(
    "runs/a", state, every_steps=4, watcher=watcher, meter=meter
) as checkpoints:
    first = checkpoints.restore()
    with Path("starts.txt").open("a") as starts:
        print(first, file=starts)
    for step in range(first, 40):
        if (plan := plans / str(step)).exists():
            checkpoints.wait()
            kind = plan.read_text()
            plan.unlink()
            while watcher.notice is None:
                time.sleep(0.1)
                if kind != "hang":
                    torch.ones(1)
        optimizer.zero_grad()
        model(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()
        checkpoints.step()
torch.save(model.state_dict(), "model.pt")
print("all done")
