"""Clocks, memory readings and the page cache."""

import gc
import os
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def slowest(time: float, device: torch.device | str = "cpu") -> float:
    """The longest of the ranks' times."""
    times = torch.tensor(time, dtype=torch.float64, device=device)
    torch.distributed.all_reduce(times, torch.distributed.ReduceOp.MAX)
    return times.item()


def print_row(subject: str, values: list[float | None]) -> None:
    cells = ("" if value is None else f"{value:.3f}" for value in values)
    print(f"{subject:<24}" + "".join(f"{cell:>11}" for cell in cells).rstrip())


def verdict(
    what: str, value: float, target: float, unit: str = "x", *, at_least: bool = False
) -> None:
    outcome = "met" if (value >= target if at_least else value <= target) else "MISSED"
    print(f"  {what:<48}{value:7.2f}{unit:<4} target {target:g}{unit}: {outcome}")


class Samples:
    """Repeated measurements, each named by a subject and a quantity."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, subject: str, **quantities: float) -> None:
        for quantity, value in quantities.items():
            self._values[subject, quantity].append(value)

    def median(self, subject: str, quantity: str) -> float | None:
        values = self._values.get((subject, quantity))
        return statistics.median(values) if values else None

    def subjects(self) -> list[str]:
        return list(dict.fromkeys(subject for subject, _ in self._values))

    def print_table(self, columns: dict[str, str]) -> None:
        """`columns` gives a title to each quantity. Limits are left out."""
        print(f"\n{'seconds':<24}" + "".join(f"{title:>11}" for title in columns.values()))
        for subject in self.subjects():
            if not subject.startswith("limit"):
                print_row(subject, [self.median(subject, column) for column in columns])

    def least(self, quantity: str, prefix: str) -> float:
        """The lowest median among the subjects that start with `prefix`."""
        medians = (self.median(s, quantity) for s in self.subjects() if s.startswith(prefix))
        return min(median for median in medians if median is not None)


def _status_bytes(field: str, process: object = "self") -> int:
    return 1024 * int(
        re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]
    )


def anonymous_bytes(process: object = "self") -> int:
    """Resident memory, without the files that are mapped."""
    return _status_bytes("RssAnon", process) + _status_bytes("RssShmem", process)


def peak_growth(work: Callable[[], object]) -> int:
    """How far the process's resident memory rises above its present level during `work`."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_bytes("VmRSS")
    work()
    return _status_bytes("VmHWM") - before


def _descriptors(directory: Path) -> Iterator[int]:
    for path in [*directory.rglob("*"), directory]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def make_durable(directory: Path) -> None:
    for descriptor in _descriptors(directory):
        os.fsync(descriptor)


def make_cold(directory: Path) -> None:
    """Drops the directory's files from the page cache."""
    make_durable(directory)
    for descriptor in _descriptors(directory):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
