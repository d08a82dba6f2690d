"""The time and memory of a transformer's step, in each precision and compiled."""

import itertools
import os
import statistics
from typing import Any

import torch
from torch import nn

import dlrt
from dlrt._bench.measure import verdict
from dlrt._bench.turns import Trainer, ratio, take_turns

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WORDS = 1024


def _sizes(device: torch.device) -> tuple[int, int, int, int]:
    return (2, 128, 8, 128) if device.type == "cpu" else (12, 768, 8, 512)


def bench_precisions(device: torch.device, seconds: float, rounds: int, compiles: bool) -> None:
    layers, width, batch, length = _sizes(device)
    print(
        f"\nA transformer on {device}: {layers} layers of width {width}, "
        f"{batch} sequences of {length}, fused AdamW"
    )
    forms: dict[str, tuple[torch.dtype | None, bool]] = {
        name: (dtype, False) for name, dtype in DTYPES.items()
    }
    if compiles:
        forms["the default, compiled"] = None, True
    trainers, peaks = {}, {}
    for name, (dtype, compiled) in forms.items():
        trainers[name] = transformer_on(device, dtype, compiled=compiled)
        trainers[name](2)
        peaks[name] = _peak_of_a_step(trainers[name], device)

    times = take_turns(trainers, seconds, rounds)
    print(f"  {'':<24}{'ms/step':>12}{'speed':>10}{'peak MiB':>12}")
    speeds = {name: ratio(times["fp32"], each) for name, each in times.items()}
    for name, each in times.items():
        print(
            f"  {name:<24}{statistics.median(each) * 1e3:12.1f}{speeds[name]:9.2f}x"
            f"{peaks[name] / 2**20:12.1f}"
        )
    print("  The peak is the memory that a step needs beyond the weights and optimizer state.")
    if device.type == "cuda":
        default = "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
        verdict(f"speedup of {default} over fp32", speeds[default], 2, at_least=True)


def made_up_transformer(device: torch.device) -> tuple[nn.Module, torch.Tensor]:
    """With a batch of tokens."""
    layers, width, batch, length = _sizes(device)
    torch.manual_seed(0)
    tokens = torch.randint(_WORDS, (batch, length), device=device)
    blocks = (
        nn.TransformerEncoderLayer(
            width, width // 64, 4 * width, 0, batch_first=True, norm_first=True
        )
        for _ in range(layers)
    )
    model = nn.Sequential(nn.Embedding(_WORDS, width), *blocks, nn.Linear(width, _WORDS)).to(device)
    return model, tokens


def transformer_on(device: torch.device, dtype: torch.dtype | None, *, compiled: bool) -> Trainer:
    model, tokens = made_up_transformer(device)
    amp = dlrt.MixedPrecision(
        model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True), dtype=dtype
    )
    forward: Any = torch.compile(model) if compiled else model
    targets = tokens.roll(-1, 1).flatten()

    def train(steps: int) -> torch.Tensor:
        for _ in range(steps):
            with amp.autocast():
                loss = nn.functional.cross_entropy(forward(tokens).flatten(0, 1), targets)
            amp.backward(loss)
        model.zero_grad()
        return loss

    return train


def _peak_of_a_step(train: Trainer, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        train(1)
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would report each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        train(1)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes: list[int] = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(itertools.accumulate(changes))
