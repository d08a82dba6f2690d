"""`dlrt bench device`. docs/gpu.md explains each figure."""

import functools
import math
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

import dlrt
from dlrt._bench.measure import Samples, make_cold, verdict
from dlrt._bench.peers import dcp, state_dicts
from dlrt._bench.workload import Workload

_DCP, _CACHED_DCP = "DCP async_save", "DCP async_save, cached staging"
_COPY = "one pinned copy of the state"
_TORCH = "torch's DataLoader"


def bench_device(device: torch.device, parent: Path, mib: int, rounds: int) -> None:
    dlrt.init()
    warnings.filterwarnings("ignore", module="torch.distributed")  # That there is one process.
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    print(f"{name}, {torch.get_num_threads()} cores, torch {torch.__version__}.", end=" ")
    print(f"Medians of {rounds} round(s).")
    if device.type != "cuda":
        print("This is not a GPU: the figures only show that the benchmark runs.")
    with tempfile.TemporaryDirectory(prefix="dlrt-bench-", dir=parent) as scratch:
        _bench_saves(device, Path(scratch), mib, rounds)
    _bench_feed(device, mib, rounds)


def _finish(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _timed(device: torch.device, *works: Callable[[], object]) -> float:
    """From an idle device to an idle device."""
    _finish(device)
    start = time.perf_counter()
    for work in works:
        work()
    _finish(device)
    return time.perf_counter() - start


def _judge(
    device: torch.device, what: str, value: float, target: float, *, at_least: bool = False
) -> None:
    if device.type == "cuda":
        verdict(what, value, target, at_least=at_least)
    else:
        print(f"  {what:<48}{value:7.2f}x    target {target:g}x: applies only to a GPU")


def _median(samples: Samples, subject: str, quantity: str) -> float:
    value = samples.median(subject, quantity)
    return math.nan if value is None else value


def _bench_saves(device: torch.device, scratch: Path, mib: int, rounds: int) -> None:
    work = Workload(mib, device, rows=4096 if device.type == "cuda" else 64)
    samples, timed = Samples(), functools.partial(_timed, device)
    writers = {_DCP: dcp.FileSystemWriter(scratch / "peer")}
    if device.type == "cuda":
        writers[_CACHED_DCP] = dcp.FileSystemWriter(scratch / "peer", cache_staged_state_dict=True)

    def save_with(writer: object) -> float:
        saves = []

        def save() -> None:
            saves.append(dcp.async_save(state_dicts(work), storage_writer=writer))

        stall = timed(save)
        saves[0].result()
        shutil.rmtree(scratch / "peer")
        return stall

    def two_steps(between: Callable[[], object]) -> float:
        """A save's copies to the host may go on behind them, on a stream of their own."""
        _finish(device)
        start = time.perf_counter()
        work.step()
        between()
        work.step()
        if device.type != "cpu":
            torch.accelerator.current_stream(device).synchronize()
        return time.perf_counter() - start

    size = sum(tensor.nbytes for tensor in work.tensors())
    there = torch.empty(size, dtype=torch.uint8, device=device)
    here = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type != "cpu")

    with dlrt.CheckpointManager(scratch / "dlrt", work.state(), keep_last=1) as manager:
        first = timed(manager.save)
        manager.wait()
        for writer in writers.values():
            save_with(writer)
        for _ in range(rounds):
            work.step()
            plain = two_steps(lambda: None)
            samples.add("dlrt", step=plain / 2, stall=two_steps(manager.save) - plain)
            manager.wait()
            samples.add(_COPY, stall=timed(lambda: here.copy_(there, non_blocking=True)))
            make_cold(scratch)
            samples.add("dlrt", restore=timed(manager.restore))
            for name, writer in writers.items():
                samples.add(name, stall=save_with(writer))

    print(
        f"\nSaving {size / 2**20:.0f} MiB, with a step of {_median(samples, 'dlrt', 'step'):.3f} s"
    )
    for subject in samples.subjects():
        print(f"  {subject + ' stalls':<48}{_median(samples, subject, 'stall'):7.3f} s")
    print(f"  {'dlrt, a save before its staging is pinned':<48}{first:7.3f} s")
    print(f"  {'dlrt, a cold restore':<48}{_median(samples, 'dlrt', 'restore'):7.3f} s")
    stall = _median(samples, "dlrt", "stall")
    _judge(device, "stall / DCP async_save's stall", stall / _median(samples, _DCP, "stall"), 0.25)
    _judge(device, "stall / pinned copy's time", stall / _median(samples, _COPY, "stall"), 0.1)


def _bench_feed(device: torch.device, mib: int, rounds: int) -> None:
    batch_size, batches, epochs = 64, 32, 4
    rows = torch.rand(batch_size * batches, mib * 2**20 // (4 * batch_size * batches))
    pins = device.type != "cpu"
    host = rows[:batch_size].pin_memory() if pins else rows[:batch_size]
    resident = torch.empty_like(host, device=device)
    workers, timed = torch.get_num_threads(), functools.partial(_timed, device)
    source = torch.utils.data.TensorDataset(rows)
    own = dlrt.DataLoader(source, batch_size, True, num_workers=workers, device=device)
    peer = torch.utils.data.DataLoader(
        source, batch_size, True, num_workers=workers, pin_memory=pins, persistent_workers=True
    )

    def copy() -> None:
        for _ in range(batches * epochs):
            resident.copy_(host, non_blocking=True)

    # A step computes for about twice as long as its batch takes to copy, and reads its result.
    square = torch.rand(2 * [2048 if device.type == "cuda" else 64]).to(device)
    timed(copy, lambda: square @ square)
    product_time = timed(*[lambda: square @ square] * 10) / 10
    products = math.ceil(2 * timed(copy) / (batches * epochs) / product_time)

    def step(batch: torch.Tensor) -> None:
        for _ in range(products):
            result = square @ square
        (result[0, 0] + batch[0, 0]).item()

    def loop(loader: Iterable[list[torch.Tensor]], body: Callable[[torch.Tensor], object]) -> float:
        def run() -> None:
            for _ in range(epochs):
                for (batch,) in loader:
                    body(batch.to(device, non_blocking=True))

        return timed(run)

    loaders: dict[str, Iterable[list[torch.Tensor]]] = {"dlrt": own, _TORCH: peer}
    for loader in loaders.values():
        loop(loader, id)
    samples = Samples()
    for _ in range(rounds):
        samples.add("limit", alone=timed(copy), beside=loop([[resident]] * batches, step))
        for name, loader in loaders.items():
            samples.add(name, alone=loop(loader, id), beside=loop(loader, step))

    copying, computing = (_median(samples, "limit", kind) for kind in ("alone", "beside"))
    print(f"\nFeeding batches of {host.nbytes / 2**20:.1f} MiB, with {workers} workers")
    for subject in samples.subjects():
        rate = epochs * rows.nbytes / _median(samples, subject, "alone") / 1e9
        title = "the pinned copy; the steps with no loader" if subject == "limit" else subject
        print(f"  {title:<48}{rate:7.2f} GB/s {_median(samples, subject, 'beside'):7.3f} s")
    share = copying / _median(samples, "dlrt", "alone")
    hidden = 1 - (_median(samples, "dlrt", "beside") - computing) / copying
    _judge(device, "bandwidth / pinned copy's bandwidth", share, 0.9, at_least=True)
    _judge(device, "share of the copy hidden behind compute", hidden, 0.9, at_least=True)
