"""`dlrt bench first-step`. docs/performance.md explains each figure."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import dlrt
from _dlrt_tools.arguments import Refusal
from dlrt._bench.measure import Samples, seconds, verdict

_SUBJECTS = {"without the cache": False, "with the carried cache": True}


def _job(directory: str, mirror: str, carries: bool) -> float:
    """Resumes, and returns the time of its first step, with the download of the cache."""
    device = dlrt.init().device
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2))
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    compiled = torch.compile(model)
    state = dict(model=model, optimizer=optimizer)
    with dlrt.CheckpointManager(directory, state, mirror=mirror, compile_cache=carries) as manager:
        manager.restore()

        def step() -> None:
            loss = compiled(torch.randn(8, 64, 128, device=device)).square().mean()
            loss.backward()
            optimizer.step()
            loss.item()
            manager.step()

        return seconds(step)


def _on_an_empty_disk(parent: Path, mirror: Path, carries: bool) -> float:
    with tempfile.TemporaryDirectory(dir=parent) as disk:
        caches = dict(TORCHINDUCTOR_CACHE_DIR=f"{disk}/inductor", TRITON_CACHE_DIR=f"{disk}/triton")
        words = [sys.executable, "-m", __name__, f"{disk}/run", str(mirror), str(carries)]
        variables = os.environ | caches | dict(TMPDIR=disk)
        done = subprocess.run(words, env=variables, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Refusal(f"the compiled job failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def bench_first_step(parent: Path, rounds: int) -> None:
    print(f"The first step of a compiled model on an empty disk. Medians of {rounds} job(s).")
    samples = Samples()
    with tempfile.TemporaryDirectory(prefix="dlrt-bench-", dir=parent) as name:
        folder = Path(name)
        _on_an_empty_disk(folder, folder / "mirror", carries=True)
        for _ in range(rounds):
            for subject, carries in _SUBJECTS.items():
                samples.add(subject, step=_on_an_empty_disk(folder, folder / "mirror", carries))
    samples.print_table({"step": "first step"})
    without, carried = (samples.least("step", subject) for subject in _SUBJECTS)
    verdict("with the cache / without it", carried / without, 0.5)


if __name__ == "__main__":
    print(_job(sys.argv[1], sys.argv[2], sys.argv[3] == "True"))
