"""`dlrt bench mirror`. docs/performance.md explains each figure."""

import contextlib
import os
import re
import resource
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from tqdm import trange

import dlrt
from dlrt._bench.measure import Samples, make_cold, print_row, seconds, verdict
from dlrt._bench.mirror_peers import peers
from dlrt._storage.s3 import delete_scratch, open_url, scratch_under

_TENSORS = 100
_TRAINED = 5
_SAVES = 5


def _weights(mib: int) -> dict[str, torch.Tensor]:
    return {f"layer{i}": torch.randn(mib * 2**18 // _TENSORS) for i in range(_TENSORS)}


def bench_mirror(parent: Path, to: str, mib: int, rounds: int) -> None:
    print(f"{_TENSORS} tensors, from {parent} to {to}. Medians of {rounds} round(s).")
    place = scratch_under(to)
    try:
        with tempfile.TemporaryDirectory(prefix="dlrt-bench-", dir=parent) as scratch:
            for size, target in {1: 5, mib: 1.1}.items():
                work = Path(scratch, str(size))
                _bench_copying(size, work, f"{place}/{size}", rounds, target)
            _bench_frozen(_weights(mib), Path(scratch) / "frozen", f"{place}/frozen")
    finally:
        delete_scratch(place)


def _cpu_seconds() -> float:
    """Of this process and its children, with those that still run, as dlrt's S3 client does."""
    used = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    ticks = 0
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = status.read_text().rpartition(")")[2].split()
            ticks += int(fields[11]) + int(fields[12]) if int(fields[1]) == os.getpid() else 0
    return sum(each.ru_utime + each.ru_stime for each in used) + ticks / os.sysconf("SC_CLK_TCK")


def _bench_copying(mib: int, work: Path, place: str, rounds: int, target: float) -> None:
    samples, weights, empty = Samples(), _weights(mib), work / "empty"

    def measure(subject: str, quantity: str, call: Callable[[], object]) -> None:
        before = _cpu_seconds()
        elapsed = seconds(call)
        samples.add(subject, **{quantity: elapsed, f"{quantity} cpu": _cpu_seconds() - before})

    def manager(directory: Path) -> dlrt.CheckpointManager:
        return dlrt.CheckpointManager(
            directory, {"w": weights}, mirror=f"{place}/dlrt", keep_last=1
        )

    def save_until_safe(checkpoints: dlrt.CheckpointManager) -> None:
        checkpoints.save()
        checkpoints.wait()

    for _ in trange(rounds, desc="rounds", leave=False, disable=None):
        with manager(work / "run") as checkpoints:
            checkpoints.restore()
            checkpoints.step()
            checkpoints.wait()
            for tensor in weights.values():
                tensor.add_(1)
            measure("dlrt", "safe", partial(save_until_safe, checkpoints))
        with manager(empty) as checkpoints:
            measure("dlrt", "restore", checkpoints.restore)
        checkpoint = max(path for path in (work / "run").glob("step-*") if path.is_dir())
        for name, peer in peers(place, weights, checkpoint, empty).items():
            shutil.rmtree(empty, ignore_errors=True)
            make_cold(checkpoint)
            measure(name, "safe", partial(peer.save, f"{place}/peer"))
            measure(name, "restore", partial(peer.restore, f"{place}/peer"))
            delete_scratch(f"{place}/peer")
        shutil.rmtree(empty, ignore_errors=True)

    print(f"\n{mib} MiB", end="")
    samples.print_table(
        {"safe": "to safe", "safe cpu": "its CPU", "restore": "restore", "restore cpu": "its CPU"}
    )
    for name in {"s5cmd", "cp"} & set(samples.subjects()):
        for quantity, limit in (("safe", target), ("restore", 1.25))[: 1 + (mib > 1)]:
            ratio = (samples.median("dlrt", quantity) or 0) / (samples.median(name, quantity) or 1)
            verdict(
                f"time to {'be safe' if quantity == 'safe' else 'restore'} / {name}'s", ratio, limit
            )


def _bytes_written() -> int:
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


def _objects(place: str) -> dict[tuple[str, object], int]:
    """Sizes, by each object's name and version, so that one that is sent again counts again."""
    if not place.startswith("s3://"):
        found = ((path, path.stat()) for path in Path(place).rglob("*") if path.is_file())
        return {(str(path), status.st_mtime_ns): status.st_size for path, status in found}
    bucket, prefix = open_url(place)
    return {(each.key, each.etag): each.size for each in bucket.objects(f"{prefix}/")}


def _bench_frozen(weights: dict[str, torch.Tensor], run: Path, place: str) -> None:
    """One manager has no mirror, so that all that it writes is the checkpoint."""
    total = sum(tensor.nbytes for tensor in weights.values())
    print(f"\n{'with 95% frozen':<24}{'written %':>11}{'uploaded %':>11}{'durable s':>11}")
    worst = 0.0
    with (
        dlrt.CheckpointManager(run / "a", {"w": weights}, keep_last=None) as local,
        dlrt.CheckpointManager(run / "b", {"w": weights}, keep_last=None, mirror=place) as mirrored,
    ):
        for step in range(1, _SAVES + 1):
            for tensor in list(weights.values())[:: _TENSORS // _TRAINED]:
                tensor.add_(1)
            known = _objects(place)
            before = _bytes_written()
            durable = seconds(partial(local.save, step)) + seconds(local.wait)
            written = 100 * (_bytes_written() - before) / total
            mirrored.save(step)
            mirrored.wait()
            sent = 100 * sum(n for each, n in _objects(place).items() if each not in known) / total
            print_row(f"save {step}", [written, sent, durable])
            if step >= 3:
                worst = max(worst, written, sent)
    verdict("most written or uploaded, from the third save", worst, 6, "%")
