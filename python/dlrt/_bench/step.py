"""`dlrt bench step`: a small step from C++ and from Python, and a large one in each precision."""

import copy
import functools
import itertools
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import dlrt
from dlrt import _C
from dlrt._bench.measure import verdict
from dlrt._bench.precisions import bench_precisions
from dlrt._bench.turns import Trainer, ratio, take_turns

_RATE = 1e-3
_BY_HAND, _WITH_DLRT, _NATIVE = "Python, by hand", "Python, MixedPrecision", "C++, MixedPrecision"


def bench_step(device: torch.device, seconds: float, rounds: int, compiles: bool) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # So small a step only loses by more.
    print(f"Perceptrons on one CPU thread; medians of {rounds} rounds of {seconds:g} s.")
    time = functools.partial(_compare, seconds=seconds, rounds=rounds)
    time("fp16 with loss scaling, fused SGD", [32, 64, 10], 16, torch.float16, False, target=1.8)
    time("fp32, fused AdamW", [64, 128, 128, 10], 32, torch.float32, True, target=1.5)
    torch.set_num_threads(threads)
    bench_precisions(device, seconds, rounds, compiles)


def _compare(
    title: str,
    widths: list[int],
    batch: int,
    dtype: torch.dtype,
    adamw: bool,
    *,
    seconds: float,
    rounds: int,
    target: float,
) -> None:
    torch.manual_seed(0)
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    model = nn.Sequential(*itertools.chain(*layers))[:-1]
    data = torch.randn(batch, widths[0]), torch.randint(widths[-1], (batch,))
    makers: dict[str, Callable[[], Trainer]] = {
        _BY_HAND: lambda: _by_hand(copy.deepcopy(model), *data, dtype, adamw),
        _WITH_DLRT: lambda: _with_dlrt(copy.deepcopy(model), *data, dtype, adamw),
        _NATIVE: lambda: _C.native_perceptron(list(model.parameters()), *data, dtype, adamw, _RATE),
    }
    losses = {name: make()(20).item() for name, make in makers.items()}
    if len(set(losses.values())) > 1:
        raise RuntimeError(f"the loops do not do the same work: their losses are {losses}")

    times = take_turns({name: make() for name, make in makers.items()}, seconds, rounds)
    print(f"\n{title}; layers of {widths}, batches of {batch}")
    for name, each in times.items():
        print(f"  {name:<48}{sorted(each)[len(each) // 2] * 1e6:7.1f} us/step")
    verdict(
        "speedup of C++ over the hand-written loop",
        ratio(times[_BY_HAND], times[_NATIVE]),
        target,
        at_least=True,
    )
    verdict(
        "time with MixedPrecision / hand-written loop",
        ratio(times[_WITH_DLRT], times[_BY_HAND]),
        1,
    )


def _optimizer(model: nn.Module, adamw: bool) -> torch.optim.Optimizer:
    if adamw:
        return torch.optim.AdamW(model.parameters(), _RATE, fused=True)
    return torch.optim.SGD(model.parameters(), _RATE, momentum=0.9, fused=True)


def _by_hand(
    model: nn.Module, x: torch.Tensor, y: torch.Tensor, dtype: torch.dtype, adamw: bool
) -> Trainer:
    optimizer, scaler = _optimizer(model, adamw), torch.amp.GradScaler("cpu")

    def in_fp32(steps: int) -> torch.Tensor:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = cross_entropy(model(x), y)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        return loss

    def in_fp16(steps: int) -> torch.Tensor:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype):
                loss = cross_entropy(model(x), y)
            scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
            scaler.step(optimizer)
            scaler.update()
        return loss

    return in_fp32 if dtype is torch.float32 else in_fp16


def _with_dlrt(
    model: nn.Module, x: torch.Tensor, y: torch.Tensor, dtype: torch.dtype, adamw: bool
) -> Trainer:
    amp = dlrt.MixedPrecision(model, _optimizer(model, adamw), dtype=dtype)

    def train(steps: int) -> torch.Tensor:
        for _ in range(steps):
            with amp.autocast():
                loss = cross_entropy(model(x), y)
            amp.backward(loss)
        return loss

    return train
