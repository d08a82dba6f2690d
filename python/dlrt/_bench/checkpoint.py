"""`dlrt bench checkpoint`. docs/performance.md explains each figure."""

import functools
import math
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import trange

import dlrt
from dlrt._bench import overheads
from dlrt._bench.limits import Limits
from dlrt._bench.measure import Samples, make_cold, print_row, seconds, verdict
from dlrt._bench.peers import Peer, peers
from dlrt._bench.ranks import bench_ranks
from dlrt._bench.stall import StallClock
from dlrt._bench.workload import Workload

_DLRT = "dlrt"
_MIB = 2**20


def bench_checkpoint(parent: Path, mib: int, rounds: int, small_count: int) -> None:
    if dlrt.init(backend="gloo").size > 1:
        bench_ranks(parent, mib, rounds)
        return
    torch.distributed.destroy_process_group()  # So that DCP pays for no collective.
    warnings.filterwarnings("ignore", module="torch.distributed")  # That there is one process.
    work = Workload(mib)
    size = sum(tensor.nbytes for tensor in work.tensors())
    print(
        f"{size / _MIB:.0f} MiB in {len(work.tensors())} tensors, {torch.get_num_threads()} "
        f"threads, torch {torch.__version__}, in {parent}. Medians of {rounds} round(s)."
    )
    with tempfile.TemporaryDirectory(prefix="dlrt-bench-", dir=parent) as name:
        scratch = Path(name)
        _print_times(_measure_times(work, size, scratch, rounds))
        _print_overheads(work, size, scratch / "overheads", rounds, small_count)


def _measure_times(work: Workload, size: int, scratch: Path, rounds: int) -> Samples:
    samples, limits, others = Samples(), Limits(size), peers()
    for _ in trange(rounds, desc="rounds", leave=False, disable=None):
        limits.measure_disk(scratch, samples)
        _measure_dlrt(work, limits, scratch / "dlrt", samples)
        for peer in others:
            _measure_peer(peer, work, scratch / "peer", samples)
    return samples


def _time_lost(work: Workload, save: Callable[[], Callable[[], object]], durable: float) -> float:
    """What a background save adds to the steps that it runs beside, against those around them."""
    count = max(2, math.ceil(1.5 * durable / work.time_of_steps(1)))
    before = work.time_of_steps(count)
    start = time.perf_counter()
    wait = save()
    work.time_of_steps(count)
    wait()
    during = time.perf_counter() - start
    return during - (before + work.time_of_steps(count)) / 2


def _discard(directory: Path) -> None:
    shutil.rmtree(directory)
    make_cold(directory.parent)  # So that the next subject does not pay for the deletion.


def _measure_dlrt(work: Workload, limits: Limits, directory: Path, samples: Samples) -> None:
    clock = StallClock(work, directory, keep_last=1)
    manager = clock.manager

    def stall() -> float:
        # Memory bandwidth drifts on a shared host, so the copy is timed beside each save.
        work.step()
        limits.measure_copy(samples)
        result = clock.stall()
        make_cold(directory)
        return result

    with clock:
        samples.add(_DLRT, first_stall=stall())
        for _ in range(3):
            samples.add(_DLRT, stall=stall())
        durable = seconds(lambda: manager.save().wait())
        manager.wait()
        make_cold(directory)
        lost = _time_lost(work, lambda: manager.save().wait, durable)
    samples.add(_DLRT, durable=durable, lost=lost)

    # As in a new process: no optimizer state yet, and no staging memory.
    state = work.state() | {"optimizer": work.new_optimizer()}
    with dlrt.CheckpointManager(directory, state) as fresh:
        make_cold(directory)
        samples.add(_DLRT, restore=seconds(fresh.restore))
    _discard(directory)


def _measure_peer(peer: Peer, work: Workload, directory: Path, samples: Samples) -> None:
    directory.mkdir()
    start = time.perf_counter()
    wait = peer.save(work, directory)
    stall = durable = lost = time.perf_counter() - start
    if wait is not None:
        durable += seconds(wait)
        lost = _time_lost(work, lambda: peer.save(work, directory / "again") or wait, durable)
    samples.add(peer.name, stall=stall, durable=durable, lost=lost)
    if peer.load is not None:
        make_cold(directory)
        load = functools.partial(peer.load, work, work.new_optimizer(), directory)
        samples.add(peer.name, restore=seconds(load))
    _discard(directory)


def _print_times(samples: Samples) -> None:
    copy, write, read = (samples.least(kind, "limit") for kind in ("copy", "write", "read"))
    samples.print_table(
        {"stall": "stall", "lost": "time lost", "durable": "durable", "restore": "restore"}
    )
    print_row("copy, raw write and read", [copy, None, write, read])
    read_new = samples.least("read_new", "limit")
    print_row("raw read into new memory", [None, None, None, read_new])

    def ratio(subject: str, quantity: str, limit: float) -> float:
        return (samples.median(subject, quantity) or math.nan) / limit

    first = samples.median(_DLRT, "first_stall")
    print(
        f"\nA run's first save also allocates its staging memory, and stalls for {first:.3f} s.\n"
    )
    verdict("stall / memory copy", ratio(_DLRT, "stall", copy), 1.2)
    verdict("time until durable / raw write", ratio(_DLRT, "durable", write), 1.25)
    verdict("restore / raw read", ratio(_DLRT, "restore", read), 1.25)
    verdict("restore / raw read into new memory", ratio(_DLRT, "restore", read_new), 1.25)


def _print_overheads(work: Workload, size: int, directory: Path, rounds: int, count: int) -> None:
    verdict("an idle step() with a watcher", overheads.idle_step(work, directory) * 1e6, 2, " us")

    print(f"\n{'peak extra MiB':<24}{'saving':>11}{'restoring':>11}")
    for budget in (None, size // 8):
        saving, restoring = overheads.peak_memory(work, directory, budget)
        title = (
            f"state of {size / _MIB:.0f}" if budget is None else f"budget of {budget / _MIB:.0f}"
        )
        print(f"{title:<24}{saving / _MIB:>11.0f}{restoring / _MIB:>11.0f}")

    print(f"\n{'us per small tensor':<24}{'saving':>11}{'restoring':>11}")
    for tensors in (count // 4, count):
        times = overheads.small_tensors(tensors, directory, rounds)
        print(f"{f'{tensors} tensors':<24}" + "".join(f"{t / tensors * 1e6:>11.1f}" for t in times))
