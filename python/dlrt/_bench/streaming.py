"""`dlrt bench loader --stream`. docs/performance.md explains each figure."""

import contextlib
import functools
import importlib.util
import io
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dlrt
from dlrt._bench import datasets, streaming_peers
from dlrt._bench.loader_clock import BATCH
from dlrt._bench.measure import Samples, seconds, verdict
from dlrt._pack.images import pack_images
from dlrt._pack.index import index_folder
from dlrt._storage.s3 import delete_scratch, scratch_under, upload_folder
from dlrt.data import ImageShards, ImageTransform, Tokens

_SHARD_BYTES, _LENGTH = 32 << 20, 1024
Maker = Callable[[Path], Iterable[Any]]
"""Is given an empty folder for its cache."""


def bench_streaming(under: str, images: Path | None, duration: float, rounds: int) -> None:
    """The datasets grow with `duration`."""
    dlrt.init()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    url, cores = scratch_under(under), torch.get_num_threads()
    print(f"{cores} cores, shuffled batches of {BATCH}, from an empty cache.", end=" ")
    print(f"Medians of {rounds} epoch(s).")
    with tempfile.TemporaryDirectory(prefix="dlrt-bench-") as name, contextlib.ExitStack() as stack:
        stack.callback(delete_scratch, url)
        scratch = Path(name)
        images = images or datasets.made_up_photographs(scratch / "made-up")
        folder = datasets.repeated(images, scratch / "images", max(int(6000 * duration), 4 * BATCH))
        _bench_images(folder, scratch, url, cores, rounds)
        tokens = np.random.default_rng(0).integers(
            50_000, size=(max(int(100_000 * duration), 40 * BATCH), _LENGTH + 1), dtype=np.uint16
        )
        _bench_tokens(tokens, scratch, url, cores, rounds)
        _bench_start(tokens, scratch, url, rounds)


def _compare(title: str, makers: dict[str, Maker], rounds: int, targets: dict[str, float]) -> None:
    samples = Samples()
    for _ in range(rounds):
        for name, make in makers.items():
            with tempfile.TemporaryDirectory(prefix="dlrt-bench-") as cache:
                start = time.perf_counter()
                batches = iter(make(Path(cache)))
                count, first = len(next(batches)[1]), time.perf_counter() - start
                count += sum(len(batch[1]) for batch in batches)
                # From the start, or what a loader fetches before its first batch would be free.
                samples.add(name, time=(time.perf_counter() - start) / count, first=first)
                del batches  # It would go on writing to the cache.
    print(f"\n{title:<44}{'samples/s':>16}{'s to a batch':>14}")
    for name in makers:
        each, first = (samples.median(name, quantity) or 0 for quantity in ("time", "first"))
        print(f"  {name:<42}{1 / each:>16,.0f}{first:>14.2f}")
    for peer, target in targets.items():
        if any(name.startswith(peer) for name in makers):
            ratio = samples.least("time", peer) / samples.least("time", "dlrt from S3")
            verdict(f"speedup over {peer}", ratio, target, at_least=True)
        else:
            print(f"  {peer} is not installed.")


def _bench_images(folder: Path, scratch: Path, url: str, cores: int, rounds: int) -> None:
    def own(place: str | Path, workers: int, cache: Path) -> dlrt.DataLoader:
        images = ImageShards(place, ImageTransform.train(224), cache_dir=cache)
        return dlrt.DataLoader(images, BATCH, True, num_workers=workers)

    (shards := scratch / "shards").mkdir()
    pack_images(folder, shards, _SHARD_BYTES, False)
    index_folder(shards)
    upload_folder(shards, f"{url}/shards")
    places: dict[str, str | Path] = {
        "dlrt from S3": f"{url}/shards",
        "dlrt on local shards": shards,
    }

    def both(workers: int) -> dict[str, Maker]:
        return {name: functools.partial(own, place, workers) for name, place in places.items()}

    makers = both(cores)
    if importlib.util.find_spec("webdataset") and shutil.which("curl"):
        urls = [f"{url}/shards/{each.name}" for each in sorted(shards.glob("*.tar"))]
        makers["webdataset"] = lambda _: streaming_peers.webdataset_images(urls, cores)
    if importlib.util.find_spec("litdata"):
        with contextlib.redirect_stdout(io.StringIO()):
            streaming_peers.write_litdata_images(folder, scratch / "lit-images", _SHARD_BYTES)
        upload_folder(scratch / "lit-images", place := f"{url}/lit-images")
        makers["litdata"] = functools.partial(streaming_peers.litdata_images, place, cores)
    targets = {"dlrt on local": 0.9, "webdataset": 2, "litdata": 2}
    _compare("Images, decoded on every core", makers, rounds, targets)
    if cores > 1:
        # The loop's own thread decodes too when it has to wait.
        half = both(cores // 2 - 1)
        _compare("Images, decoded on half of the cores", half, rounds, {"dlrt on local": 0.9})


def _upload_tokens(tokens: np.ndarray, shards: int, folder: Path, url: str) -> None:
    folder.mkdir()
    for number, part in enumerate(np.array_split(tokens, shards)):
        np.save(folder / f"{number:04}.npy", part)
    index_folder(folder)
    upload_folder(folder, url)


def _token_loader(url: str, workers: int, cache: Path) -> dlrt.DataLoader:
    return dlrt.DataLoader(Tokens(url, _LENGTH, cache_dir=cache), BATCH, True, num_workers=workers)


def _bench_tokens(tokens: np.ndarray, scratch: Path, url: str, cores: int, rounds: int) -> None:
    _upload_tokens(tokens, 10, scratch / "tokens", f"{url}/tokens")
    makers: dict[str, Maker] = {
        "dlrt from S3": functools.partial(_token_loader, f"{url}/tokens", cores)
    }
    if importlib.util.find_spec("litdata"):
        streaming_peers.write_litdata_tokens(tokens, scratch / "lit-tokens", _SHARD_BYTES)
        upload_folder(scratch / "lit-tokens", place := f"{url}/lit-tokens")
        for count in sorted({0, cores}):
            makers[f"litdata, {count} worker(s)"] = functools.partial(
                streaming_peers.litdata_tokens, place, _LENGTH, count
            )
    _compare(f"Tokens: windows of {_LENGTH}", makers, rounds, {"litdata": 2})


def _bench_start(tokens: np.ndarray, scratch: Path, url: str, rounds: int) -> None:
    def first_batch(place: str, share: float, cache: Path) -> None:
        loader = _token_loader(place, 1, cache)
        position = int(share * len(loader)) * BATCH
        loader.load_state_dict(loader.state_dict() | {"position": position})
        next(iter(loader))
        loaders.append(loader)  # Its end is not timed.

    def timed(place: str, share: float) -> float:
        with tempfile.TemporaryDirectory(prefix="dlrt-bench-") as cache:
            taken = seconds(lambda: first_batch(place, share, Path(cache)))
            loaders.clear()
            return taken

    loaders: list[dlrt.DataLoader] = []
    _upload_tokens(tokens[: len(tokens) // 10], 1, scratch / "tenth", f"{url}/tenth")
    print(f"\n{'s from making a source to its first batch':<44}{'at 8%':>8}{'at 80%':>8}")
    for title, name in [("A tenth of the tokens", "tenth"), ("All of them", "tokens")]:
        times = [[timed(f"{url}/{name}", at) for at in (0.08, 0.8)] for _ in range(rounds)]
        early, late = map(statistics.median, zip(*times, strict=True))
        print(f"  {title:<42}{early:>8.2f}{late:>8.2f}")
