"""`dlrt smoke`: proves in seconds that this host can train."""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

import dlrt
from _dlrt_tools import host
from _dlrt_tools.arguments import Commands, directory
from dlrt._smoke.problem import Failed, Problem


def add_command(commands: Commands) -> None:
    summary = "train a small model on each GPU or the CPU, and check the result"
    command = commands.add_parser("smoke", help=summary, description=summary)
    command.add_argument(
        "--dir",
        type=directory,
        help="where to write the test checkpoint (default: $TMPDIR or /tmp)",
    )
    command.add_argument(
        "--tensorflow",
        nargs="?",
        const=sys.executable,
        metavar="PYTHON",
        help="also test TensorFlow, with and without XLA, in PYTHON (default: this Python)",
    )
    command.set_defaults(main=_smoke)


def _smoke(args: argparse.Namespace) -> int:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    problem, failures = Problem(), 0
    with tempfile.TemporaryDirectory(prefix="dlrt-smoke-", dir=args.dir) as scratch:
        checks: dict[str, Callable[[], str]] = {}
        if not gpus and host.ask("gather")["gpu"]["count"]:
            checks["GPU"] = _no_gpu
        for device in gpus or [torch.device("cpu")]:
            checks[f"training on {device}"] = functools.partial(_train, problem, device)
        first = gpus[0] if gpus else torch.device("cpu")
        checks["mixed precision"] = functools.partial(_mixed_precision, first)
        checks["loader"] = functools.partial(_load, first)
        checks["checkpoint"] = functools.partial(_round_trip, first, Path(scratch, "run"))
        for xla in (False, True) if args.tensorflow else ():
            checks["TensorFlow" + " with XLA" * xla] = functools.partial(
                _in_tensorflow, problem, args.tensorflow, xla, Path(scratch)
            )

        for name, check in checks.items():
            start = time.perf_counter()
            try:
                outcome, text = "ok", check()
            except (Failed, RuntimeError, OSError) as error:
                outcome, text, failures = "FAILED", str(error), failures + 1
            print(f"{outcome:<8}{name:<21}{time.perf_counter() - start:5.1f} s  {text}", flush=True)
    if failures:
        print(f"{failures} check(s) failed. To find out why, run: dlrt doctor")
    return int(failures > 0)


def _no_gpu() -> str:
    raise Failed("this host has a GPU, but torch does not see it.")


def _train(problem: Problem, device: torch.device) -> str:
    model = nn.Linear(*problem.weight.shape).to(device)
    model.load_state_dict(
        {"weight": torch.from_numpy(problem.weight.T), "bias": torch.zeros_like(model.bias)}
    )
    x, y = (torch.from_numpy(each).to(device) for each in (problem.x, problem.y))
    optimizer, losses = torch.optim.SGD(model.parameters(), problem.rate), []
    for _ in range(problem.steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())
    return problem.judge(losses)


def _mixed_precision(device: torch.device) -> str:
    torch.manual_seed(0)
    model, x = nn.Linear(64, 64, device=device), torch.randn(32, 64, device=device)
    (exact,) = torch.autograd.grad(model(x).square().mean(), model.weight)
    before = model.weight.detach().clone()
    dtype = torch.bfloat16 if device.type == "cpu" else None
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters(), 1.0), dtype=dtype)
    with amp.autocast():
        output = model(x)
    amp.backward(output.float().square().mean())
    error = float((before - model.weight.detach() - exact).norm() / exact.norm())
    if output.dtype is not amp.dtype or not error < 0.02:
        raise Failed(f"a step in {output.dtype} differs by {error:.1%} from the same step in fp32.")
    return f"a step in {amp.dtype} is within {error:.2%} of the one in fp32"


def _load(device: torch.device) -> str:
    numbers = torch.arange(4096)
    for dataset in (dlrt.data.Tensors(numbers), [(number,) for number in numbers.tolist()]):
        loader = dlrt.DataLoader(dataset, 64, shuffle=True, num_workers=2, device=device)
        seen = torch.cat([batch for (batch,) in loader]).cpu()
        if not seen.sort().values.equal(numbers):
            raise Failed("an epoch did not give each sample once.")
    return "threads and processes each gave every sample once"


def _round_trip(device: torch.device, run: Path) -> str:
    saved, restored = ({"weights": torch.randn(1 << 20, device=device)} for _ in range(2))
    with dlrt.CheckpointManager(run, saved) as checkpoints:
        checkpoints.step()
    with dlrt.CheckpointManager(run, restored) as checkpoints:
        checkpoints.restore()
    if not saved["weights"].equal(restored["weights"]):
        raise Failed("what was restored is not what was saved.")
    return "the restored weights are identical"


def _in_tensorflow(problem: Problem, python: str, xla: bool, scratch: Path) -> str:
    np.savez(
        scratch / "problem.npz",
        x=problem.x,
        y=problem.y,
        weight=problem.weight,
        rate=problem.rate,
        steps=problem.steps,
        xla=xla,
    )
    script = Path(__file__).with_name("in_tensorflow.py")
    done = subprocess.run(
        [python, script, scratch / "problem.npz"], capture_output=True, text=True, errors="replace"
    )
    if done.returncode != 0:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise Failed(
            f"{last_line or f'code {done.returncode}'}. If TensorFlow is in another environment, "
            "pass that environment's Python to --tensorflow."
        )
    runs = json.loads(done.stdout.splitlines()[-1])
    return "; ".join(f"on {device}, {problem.judge(losses)}" for device, losses in runs.items())
