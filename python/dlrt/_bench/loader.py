"""`dlrt bench loader`. docs/performance.md explains each figure."""

import functools
import importlib.util
import multiprocessing
import statistics
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dlrt
from dlrt._bench import datasets
from dlrt._bench.loader_clock import BATCH, Clock, ours, torchs
from dlrt._bench.measure import anonymous_bytes, seconds, verdict
from dlrt.data import ImageFolder, Tensors, Tokens


def bench_loader(images: Path | None, duration: float, rounds: int) -> None:
    dlrt.init()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    clock = Clock(duration, rounds, torch.get_num_threads())
    print(f"{clock.cores} cores, torch {torch.__version__}, shuffled batches of {BATCH}.", end=" ")
    print(f"Medians of {rounds} round(s) of {duration:g} s.")
    with tempfile.TemporaryDirectory(prefix="dlrt-bench-") as name:
        scratch = Path(name)
        if importlib.util.find_spec("torchvision"):
            from dlrt._bench.recipes import bench_images, modern_recipe

            images = images or datasets.made_up_photographs(scratch / "made-up")
            bench_images(clock, datasets.repeated(images, scratch / "images", 10_000))
            _bench_memory(images, modern_recipe(), scratch, files=max(int(200 * duration), 10))
        else:
            print("torchvision is not installed, so images are left out.")
        _bench_arrays(clock, scratch / "tokens.bin")
        _bench_python(clock)
        _bench_resume()


def _bench_arrays(clock: Clock, path: Path) -> None:
    counts = sorted({0, 1, clock.cores})
    tensors = torch.rand(60_000, 1, 28, 28), torch.randint(10, (60_000,))
    np.random.default_rng(0).integers(50_000, size=50_000_000, dtype=np.uint16).tofile(path)
    for title, own, peer in [
        ("Tensors: 28 x 28 floats", Tensors(*tensors), torch.utils.data.TensorDataset(*tensors)),
        ("Tokens: windows of 256", Tokens(path, 256, "uint16"), datasets.MappedTokens(path, 256)),
        (
            "Tokens: windows of 1024",
            Tokens(path, 1024, "uint16"),
            datasets.MappedTokens(path, 1024),
        ),
    ]:
        best = clock.best(title, ours(own, counts) | torchs(peer, counts))
        verdict(
            "speedup of dlrt's best over torch's best",
            best("dlrt") / best("torch"),
            10,
            at_least=True,
        )


def _bench_python(clock: Clock) -> None:
    # With no workers the two are close, and a shared host drifts, so they take turns more often.
    clock = Clock(clock.seconds / 5, clock.rounds * (5 if clock.seconds >= 0.1 else 1), clock.cores)
    for title, dataset, targets in [
        ("A Python dataset of 28 x 28 images", datasets.SmallImages(), {0: 0.95, 2: 1.2}),
        ("A Python dataset of tiny samples", datasets.TinySamples(), {0: 0.85, 2: 1.5}),
    ]:
        best = clock.best(title, ours(dataset, targets) | torchs(dataset, targets))
        for count, target in targets.items():
            ratio = best(f"dlrt, {count} ") / best(f"torch, {count} ")
            verdict(f"speedup over torch, with {count} workers", ratio, target, at_least=True)


def _bench_resume() -> None:
    def first_batch(dataset: Any, position: int) -> float:
        loader = dlrt.DataLoader(dataset, BATCH, True)
        state = loader.state_dict() | {"position": position}
        return seconds(lambda: next(iter(_loaded(loader, state))))

    print(f"\n{'us from a restore to the first batch':<44}{'at 0':>8}{'at 100 million':>16}")
    length = 200_000_000
    sources = {"Tensors": Tensors(torch.empty(length, 0)), "Python": datasets.TinySamples(length)}
    for name, dataset in sources.items():
        times = [[first_batch(dataset, at) for at in (0, length // 2)] for _ in range(101)]
        start, middle = (statistics.median(column) * 1e6 for column in zip(*times, strict=True))
        print(f"  {name:<42}{start:>8.0f}{middle:>16.0f}")


def _loaded(loader: dlrt.DataLoader, state: dict[str, Any]) -> dlrt.DataLoader:
    loader.load_state_dict(state)
    return loader


def _bench_memory(images: Path, recipe: Any, scratch: Path, files: int) -> None:
    def growth(dataset: Any, epochs: int) -> list[float]:
        before, levels = anonymous_bytes(), []
        loader = dlrt.DataLoader(dataset, 16, True, num_workers=2, persistent_workers=True)

        def added() -> int:
            pids = ["self", *(child.pid for child in multiprocessing.active_children())]
            return sum(anonymous_bytes(pid) - before for pid in pids)

        for _ in range(epochs):
            levels.append(max(added() for _ in loader) / 2**20)
        return levels

    print(f"\n{'MiB that a loader adds':<44}{'epoch 1':>8}{'epoch 10':>10}{'10x the data':>14}")
    few, many = (datasets.repeated(images, scratch / str(n), n) for n in (files, 10 * files))
    makers = {"ImageFolder": functools.partial(ImageFolder, transform=recipe)}
    for name, make in (makers | {"torchvision's ImageFolder": datasets.with_v2}).items():
        levels, (larger,) = growth(make(few), 10), growth(make(many), 1)
        print(f"  {name:<42}{levels[0]:>8.0f}{levels[-1]:>10.0f}{larger:>14.0f}")
