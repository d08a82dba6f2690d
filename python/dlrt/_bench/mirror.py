"""`dlrt bench mirror`. docs/performance.md explains each figure."""

import json
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch
from tqdm import trange

import dlrt
from dlrt._bench.measure import Samples, make_cold, make_durable, print_row, seconds, verdict
from dlrt._storage.aws import aws, delete_scratch, scratch_under

_TENSORS = 100
_TRAINED = 5
_SAVES = 5


def bench_mirror(parent: Path, to: str, mib: int, rounds: int) -> None:
    weights = {f"layer{i}": torch.randn(mib * 2**18 // _TENSORS) for i in range(_TENSORS)}
    print(f"{mib} MiB in {_TENSORS} tensors, from {parent} to {to}. Medians of {rounds} round(s).")
    place = scratch_under(to)
    try:
        with tempfile.TemporaryDirectory(prefix="dlrt-bench-", dir=parent) as scratch:
            _bench_copying(weights, Path(scratch) / "copying", place, rounds)
            _bench_frozen(weights, Path(scratch) / "frozen", f"{place}/frozen")
    finally:
        delete_scratch(place)


def _copy_plainly(checkpoint: Path, place: str) -> None:
    if place.startswith("s3://"):
        aws("s3", "cp", "--recursive", "--only-show-errors", str(checkpoint), place)
    else:
        subprocess.run(["cp", "-r", "--", checkpoint, place], check=True)
        make_durable(Path(place))


def _bench_copying(weights: dict[str, torch.Tensor], run: Path, place: str, rounds: int) -> None:
    samples = Samples()
    for _ in trange(rounds, desc="rounds", leave=False, disable=None):
        manager = dlrt.CheckpointManager(run, {"w": weights}, mirror=f"{place}/dlrt", keep_last=1)
        manager.restore()
        manager.step()
        manager.wait()
        for tensor in weights.values():
            tensor.add_(1)
        saved = manager.save()
        saved.wait()
        safe = seconds(manager.wait)
        samples.add("dlrt", safe=safe, pruned=safe + seconds(manager.close))
        make_cold(saved.path)
        samples.add(
            "plain client", safe=seconds(partial(_copy_plainly, saved.path, f"{place}/plain"))
        )
        delete_scratch(f"{place}/plain")
    samples.print_table({"safe": "copied", "pruned": "and pruned"})
    ratio = samples.least("safe", "dlrt") / samples.least("safe", "plain")
    verdict("mirroring time / plain client's time", ratio, 1.2)


def _bytes_written() -> int:
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


def _objects(place: str) -> dict[tuple[str, object], int]:
    """Sizes, by each object's name and time, so that one that is sent again counts again."""
    if not place.startswith("s3://"):
        found = ((path, path.stat()) for path in Path(place).rglob("*") if path.is_file())
        return {(str(path), status.st_mtime_ns): status.st_size for path, status in found}
    bucket, _, prefix = place.removeprefix("s3://").partition("/")
    where = f"--bucket={bucket}", f"--prefix={prefix}/", "--output=json"
    listing = aws("s3api", "list-objects-v2", *where, "--query=Contents[].[Key,LastModified,Size]")
    return {(key, time): count for key, time, count in json.loads(listing) or []}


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
