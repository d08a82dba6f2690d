"""A tiny script for the drill, with a fault of the caller's choice."""

import os
import sys
from pathlib import Path

import torch

import dlrt

directory, fault = Path(sys.argv[1]), sys.argv[2]
assert "AWS_EC2_METADATA_DISABLED" not in os.environ
assert os.environ["AWS_EC2_METADATA_SERVICE_ENDPOINT"].startswith("http://127.0.0.1:")

torch.manual_seed(os.getpid() if fault == "unseeded" else 0)
weight, momentum = torch.zeros(3), torch.zeros(3)
watcher = dlrt.SpotWatcher(interval=0.02)


def advance():
    weight.add_(momentum.mul_(0.9).add_(torch.randn(3)))


if fault in ("torch.save", "deaf"):
    start, file = 0, directory / "last.pt"
    if file.exists():
        start, weight, momentum, generator = torch.load(file)
        torch.set_rng_state(generator)
    for step in range(start + 1, 41):
        advance()
        if watcher.check() is dlrt.Action.STOP and fault != "deaf":
            torch.save((step, weight, momentum, torch.get_rng_state()), file)
            watcher.exit()
    torch.save({"weight": weight}, directory / "final.pt")
    sys.exit()

if fault == "arguments last":  # It forgets its weights, and ends with a file that holds none.
    from safetensors.torch import save_file

    for _ in range(40):
        advance()
        if watcher.check() is dlrt.Action.STOP:
            (directory / "stopped").touch()
            watcher.exit()
    save_file(
        {"weight": weight + (directory / "stopped").exists()}, directory / "model.safetensors"
    )
    torch.save({"rate": 0.1}, directory / "training_args.bin")
    sys.exit()

states = {"forgetful": dict(weight=weight), "no model": dict(count=torch.tensor(0))}
mirror = fault if fault.endswith("/mirror") else None
with dlrt.CheckpointManager(
    directory / "nested",
    states.get(fault, dict(weight=weight, momentum=momentum)),
    every_steps=None if fault == "never saves" else 3,
    watcher=None if fault == "no watcher" else watcher,
    mirror=mirror,
) as checkpoints:
    start = checkpoints.restore()
    if mirror and start and not (directory / "note").exists():
        weight.add_(1)
    (directory / "note").touch()
    for _ in range(start, 40):
        advance()
        checkpoints.step()
