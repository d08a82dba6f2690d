"""The image recipes of `dlrt bench loader`, under dlrt and under its peers."""

import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torchvision
from torchvision import transforms

from dlrt._bench import datasets
from dlrt._bench.loader_clock import BATCH, Clock, Subjects, ours, torchs
from dlrt._bench.measure import verdict
from dlrt.data import ImageFolder, Views

_SIZE = 224


def _recipe(*augmentations: Any, erases: bool = False) -> Any:
    steps = [transforms.RandomResizedCrop(_SIZE), transforms.RandomHorizontalFlip(), *augmentations]
    steps += [transforms.ToTensor(), transforms.Normalize(datasets.MEAN, datasets.STD)]
    return transforms.Compose(steps + [transforms.RandomErasing(0.1)] * erases)


def modern_recipe() -> Any:
    """That of torchvision's ImageNet weights."""
    trivial = transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR)
    return _recipe(trivial, erases=True)


def _twice(recipe: Any, image: Any) -> list[Any]:
    return [recipe(image), recipe(image)]


def _through_dali(folder: Path, threads: int, augments: bool) -> Iterator[Any]:
    """Its quickest form: only the crop is decoded, bytes are erased, and batches are not copied."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug.trivial_augment import trivial_augment_wide

    mean, std = ([255 * each for each in values] for values in (datasets.MEAN, datasets.STD))

    def graph() -> Any:
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
        images = fn.decoders.image_random_crop(files, device="cpu", output_type=types.RGB)
        images = fn.resize(images, size=[_SIZE, _SIZE], interp_type=types.INTERP_LINEAR)
        if augments:
            images = trivial_augment_wide(images, fill_value=0, interp_type=types.INTERP_LINEAR)
            if fn.random.coin_flip(probability=0.1, dtype=types.BOOL):
                corner = fn.random.uniform(range=(0, 0.6), shape=2)
                sides = fn.random.uniform(range=(0.15, 0.6), shape=2)
                images = fn.erase(
                    images, anchor=corner, shape=sides, normalized=True, fill_value=mean
                )
        flips = fn.random.coin_flip()
        return fn.crop_mirror_normalize(images, mirror=flips, mean=mean, std=std), labels

    options = dict(batch_size=BATCH, num_threads=threads, device_id=None, enable_conditionals=True)
    pipeline = pipeline_def(**options)(graph)()
    while True:
        yield pipeline.run()


def _dali(folder: Path, threads: int, augments: bool) -> Subjects:
    if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")):
        return {}
    make = functools.partial(_through_dali, folder, threads, augments)
    return {f"DALI on the CPU, {threads} thread(s)": make}


def bench_images(clock: Clock, folder: Path) -> None:
    cores, counts = clock.cores, sorted({0, clock.cores, clock.cores + 1, 2 * clock.cores})

    def compare(title: str, own: Any, peers: Subjects, targets: dict[str, float]) -> None:
        best = clock.best(title, ours(ImageFolder(folder, own), [cores]) | peers)
        for peer, target in targets.items():
            if any(name.startswith(peer) for name in peers):
                verdict(f"speedup over {peer}", best("dlrt") / best(peer), target, at_least=True)
            else:
                print(f"  {peer} is not installed.")

    def pillow(transform: Any, workers: list[int]) -> Subjects:
        images = torchvision.datasets.ImageFolder(folder, transform)
        return torchs(images, workers, "torch with Pillow")

    peers = pillow(basic := _recipe(), counts) | _dali(folder, cores, augments=False)
    peers |= torchs(v2 := datasets.with_v2(folder), counts, "torch with v2")
    if importlib.util.find_spec("spdl"):
        peers[f"SPDL with v2, {cores} thread(s)"] = functools.partial(
            datasets.through_spdl, v2, BATCH, cores
        )
    compare(
        "Crop and flip", basic, peers, {"torch with Pillow": 2.5, "torch with v2": 1.8, "DALI": 2.2}
    )

    modern = modern_recipe()
    peers = pillow(modern, [cores, cores + 1]) | _dali(folder, cores, augments=True)
    compare(
        "With TrivialAugmentWide and erasing", modern, peers, {"torch with Pillow": 4, "DALI": 2.5}
    )

    view = _recipe(
        transforms.RandomApply([transforms.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
        transforms.RandomGrayscale(0.2),
        transforms.RandomApply([transforms.GaussianBlur(23)], 0.5),
    )
    peers = pillow(functools.partial(_twice, view), [cores])
    compare("SimCLR's two views", Views(view, view), peers, {"torch with Pillow": 4})
