"""`dlrt bench loader`. docs/performance.md explains each figure."""

import functools
import importlib.util
import itertools
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dlrt
from dlrt._bench import datasets
from dlrt._bench.measure import Samples, anonymous_bytes, seconds, verdict
from dlrt.data import ImageFolder, ImageTransform, Tensors, Tokens

_BATCH = 64
_Subjects = dict[str, Callable[[], Iterable[Any]]]


@dataclass(frozen=True)
class _Clock:
    seconds: float
    rounds: int
    cores: int

    def rate(self, loader: Iterable[Any]) -> float:
        """Samples a second, once the workers have started and what they read ahead is used up."""
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for _ in range(min(4 * self.cores + 2, int(100 * self.seconds) + 1)):
            next(batches)
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < self.seconds or not count:
            count += len(next(batches)[1])
        return count / elapsed

    def best(self, title: str, subjects: _Subjects) -> Callable[[str], float]:
        """Prints each one's median, and gives a way to ask for the best with some prefix."""
        samples = Samples()
        for _ in range(self.rounds):
            for name, make in subjects.items():
                samples.add(name, time=1 / self.rate(make()))
        print(f"\n{title:<44}{'samples/s':>16}")
        for name in subjects:
            print(f"  {name:<42}{1 / (samples.median(name, 'time') or 1):>16,.0f}")
        return lambda prefix: 1 / samples.least("time", prefix)


def _loaders(name: str, kind: Any, dataset: Any, counts: Iterable[int]) -> _Subjects:
    return {
        f"{name}, {count} worker(s)": functools.partial(
            kind, dataset, _BATCH, True, num_workers=count, persistent_workers=count > 0
        )
        for count in counts
    }


def _ours(dataset: Any, counts: Iterable[int]) -> _Subjects:
    return _loaders("dlrt", dlrt.DataLoader, dataset, counts)


def _torchs(dataset: Any, counts: Iterable[int], name: str = "torch") -> _Subjects:
    return _loaders(name, torch.utils.data.DataLoader, dataset, counts)


def bench_loader(images: Path | None, duration: float, rounds: int) -> None:
    dlrt.init()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    clock = _Clock(duration, rounds, torch.get_num_threads())
    print(f"{clock.cores} cores, torch {torch.__version__}, shuffled batches of {_BATCH}.", end=" ")
    print(f"Medians of {rounds} round(s) of {duration:g} s.")
    with tempfile.TemporaryDirectory(prefix="dlrt-bench-") as name:
        scratch = Path(name)
        if importlib.util.find_spec("torchvision"):
            images = images or datasets.made_up_photographs(scratch / "made-up")
            _bench_images(clock, datasets.repeated(images, scratch / "images", 10_000))
            _bench_memory(images, scratch, files=max(int(200 * duration), 10))
        else:
            print("torchvision is not installed, so images are left out.")
        _bench_arrays(clock, scratch / "tokens.bin")
        _bench_python(clock)
        _bench_resume()


def _bench_images(clock: _Clock, folder: Path) -> None:
    counts = sorted({0, clock.cores, clock.cores + 1, 2 * clock.cores})
    subjects = _ours(ImageFolder(folder, ImageTransform.train(224)), [clock.cores])
    subjects |= _torchs(datasets.with_pillow(folder), counts, "torch with Pillow")
    subjects |= _torchs(v2 := datasets.with_v2(folder), counts, "torch with v2")
    if importlib.util.find_spec("spdl"):
        subjects[f"SPDL with v2, {clock.cores} thread(s)"] = functools.partial(
            datasets.through_spdl, v2, _BATCH, clock.cores
        )
    best = clock.best("Random crops of 224, as float", subjects)
    verdict(
        "speedup over torch with Pillow", best("dlrt") / best("torch with P"), 2.5, at_least=True
    )
    verdict("speedup over torch with v2", best("dlrt") / best("torch with v2"), 1.8, at_least=True)


def _bench_arrays(clock: _Clock, path: Path) -> None:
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
        best = clock.best(title, _ours(own, counts) | _torchs(peer, counts))
        verdict(
            "speedup of dlrt's best over torch's best",
            best("dlrt") / best("torch"),
            10,
            at_least=True,
        )


def _bench_python(clock: _Clock) -> None:
    # With no workers the two are close, and a shared host drifts, so they take turns more often.
    clock = _Clock(
        clock.seconds / 5, clock.rounds * (5 if clock.seconds >= 0.1 else 1), clock.cores
    )
    for title, dataset, targets in [
        ("A Python dataset of 28 x 28 images", datasets.SmallImages(), {0: 0.95, 2: 1.2}),
        ("A Python dataset of tiny samples", datasets.TinySamples(), {0: 0.85, 2: 1.5}),
    ]:
        best = clock.best(title, _ours(dataset, targets) | _torchs(dataset, targets))
        for count, target in targets.items():
            ratio = best(f"dlrt, {count} ") / best(f"torch, {count} ")
            verdict(f"speedup over torch, with {count} workers", ratio, target, at_least=True)


def _bench_resume() -> None:
    def first_batch(dataset: Any, position: int) -> float:
        loader = dlrt.DataLoader(dataset, _BATCH, True)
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


def _bench_memory(images: Path, scratch: Path, files: int) -> None:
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
    makers = {"ImageFolder": functools.partial(ImageFolder, transform=ImageTransform.train(224))}
    for name, make in (makers | {"torchvision's ImageFolder": datasets.with_v2}).items():
        levels, (larger,) = growth(make(few), 10), growth(make(many), 1)
        print(f"  {name:<42}{levels[0]:>8.0f}{levels[-1]:>10.0f}{larger:>14.0f}")
