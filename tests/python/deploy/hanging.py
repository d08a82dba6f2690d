"""Trains for 12 steps, and does what `mode` names once, after step 4, on the last rank."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import dlrt

folder, mode = Path(sys.argv[1]), sys.argv[2]
world = dlrt.init(timeout=float(os.environ.get("PATIENCE", 600)))
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
network = torch.nn.parallel.DistributedDataParallel(model) if world.size > 1 else model
LONG = 3.5


def stuck_in_sleep():
    time.sleep(1000)


def stuck_holding_the_gil():
    sum(range(10**14))


def stuck_in_loader():
    class Data:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            stuck_in_sleep()

    next(iter(torch.utils.data.DataLoader(Data(), num_workers=1)))


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def plain_evaluation():
    for _ in range(int(LONG / 0.25)):
        model(torch.ones(4))
        time.sleep(0.25)


class Slow:
    seconds = 0

    def state_dict(self):
        time.sleep(self.seconds)
        self.seconds = 0
        return {"nothing": 0}

    def load_state_dict(self, state):
        pass


def long_work():
    with checkpoints.evaluating():
        time.sleep(LONG)
    with ThreadPoolExecutor() as pool:
        pool.submit(plain_evaluation).result()
    torch.compile(lambda x: x + 1, backend=lambda graph, _: time.sleep(LONG) or graph)(
        torch.ones(1)
    )
    state["slow"].seconds = LONG


state = dict(model=model, optimizer=optimizer, slow=Slow())
steps = 10**6 if mode == "straggle" else 12
with dlrt.CheckpointManager(
    folder, state, every_steps=2, watcher=dlrt.SpotWatcher()
) as checkpoints:
    for step in range(checkpoints.restore(), steps):
        is_last_rank = world.rank == world.size - 1
        if mode == "straggle":
            time.sleep(0.04 if is_last_rank else 0.01)
        elif step == 4:
            checkpoints.wait()
            if is_last_rank and mode != "none" and not (once := folder / ".happened").exists():
                once.touch()
                print("now", flush=True)
                globals()[mode]()
        optimizer.zero_grad()
        network(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
        checkpoints.step()
