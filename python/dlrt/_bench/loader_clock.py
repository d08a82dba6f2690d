"""Timing loaders against each other."""

import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import dlrt
from dlrt._bench.measure import Samples

BATCH = 64
Subjects = dict[str, Callable[[], Iterable[Any]]]


def _cpu_seconds() -> float:
    """Of this process and its workers."""
    stats = (
        Path(f"/proc/{each.pid}/stat").read_text() for each in multiprocessing.active_children()
    )
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:13])
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Clock:
    seconds: float
    rounds: int
    cores: int

    def measure(self, loader: Iterable[Any]) -> dict[str, float]:
        """Seconds a sample, once the workers have started and what they read ahead is used up."""
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for _ in range(min(4 * self.cores + 2, int(100 * self.seconds) + 1)):
            next(batches)
        count, cpu, start = 0, _cpu_seconds(), time.perf_counter()
        while (elapsed := time.perf_counter() - start) < self.seconds or not count:
            count += len(next(batches)[1])
        return dict(time=elapsed / count, cpu=(_cpu_seconds() - cpu) / count)

    def best(self, title: str, subjects: Subjects) -> Callable[[str], float]:
        """Prints each one's medians, and gives a way to ask for the best rate with some prefix."""
        samples = Samples()
        for _ in range(self.rounds):
            for name, make in subjects.items():
                samples.add(name, **self.measure(make()))
        print(f"\n{title:<44}{'samples/s':>16}{'CPU us each':>14}")
        for name in subjects:
            each, cpu = (samples.median(name, quantity) or 0 for quantity in ("time", "cpu"))
            print(f"  {name:<42}{1 / each:>16,.0f}{1e6 * cpu:>14,.1f}")
        return lambda prefix: 1 / samples.least("time", prefix)


def _loaders(name: str, kind: Any, dataset: Any, counts: Iterable[int]) -> Subjects:
    return {
        f"{name}, {count} worker(s)": functools.partial(
            kind, dataset, BATCH, True, num_workers=count, persistent_workers=count > 0
        )
        for count in counts
    }


def ours(dataset: Any, counts: Iterable[int]) -> Subjects:
    return _loaders("dlrt", dlrt.DataLoader, dataset, counts)


def torchs(dataset: Any, counts: Iterable[int], name: str = "torch") -> Subjects:
    return _loaders(name, torch.utils.data.DataLoader, dataset, counts)
