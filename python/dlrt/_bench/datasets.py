"""The data of `dlrt bench loader`, and the ways in which people read it today."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

import dlrt

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class SmallImages(Dataset[Any]):
    def __init__(self) -> None:
        self.images = torch.randint(256, (60_000, 1, 28, 28), dtype=torch.uint8)
        self.labels = torch.randint(10, (60_000,))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index] / 255, int(self.labels[index])


class TinySamples(Dataset[Any]):
    def __init__(self, length: int = 200_000) -> None:
        self.rows, self.length = torch.rand(1000, 8), length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.rows[index % 1000], index % 10


class MappedTokens(Dataset[Any]):
    def __init__(self, path: Path, length: int) -> None:
        self.tokens, self.length = np.asarray(np.memmap(path, np.uint16, "r")), length

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        window = self.tokens[index * self.length : (index + 1) * self.length + 1]
        tokens = torch.from_numpy(window.astype(np.int64))
        return tokens[:-1], tokens[1:]


def made_up_photographs(folder: Path) -> Path:
    """Noise whose strength falls with its frequency, as a photograph's does."""
    from PIL import Image

    (folder / "class").mkdir(parents=True)
    frequency = np.hypot(np.fft.fftfreq(375)[:, None], np.fft.rfftfreq(500)) + 0.004
    generator = np.random.default_rng(0)
    for number in range(32):
        planes = np.fft.irfft2(np.fft.rfft2(generator.normal(size=(4, 375, 500))) / frequency**1.2)
        mixed = planes[0] + 0.3 * planes[1:]
        pixels = (128 + 50 * mixed / mixed.std()).clip(0, 255).astype(np.uint8).transpose(1, 2, 0)
        Image.fromarray(pixels).save(folder / f"class/{number}.jpg", quality=92, subsampling=0)
    return folder


def repeated(images: Path, folder: Path, count: int) -> Path:
    """A folder of `count` links to the images, spread evenly over them."""
    files = [Path(path) for path, _ in dlrt.data.ImageFolder(images).samples]
    (folder / "class").mkdir(parents=True)
    for number in range(count):
        file = files[number * math.ceil(len(files) / count) % len(files)]
        (folder / f"class/{number}{file.suffix}").symlink_to(file)
    return folder


def v2_recipe() -> Any:
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    return v2.Compose(steps)


def with_v2(folder: Path) -> Any:
    from torchvision import datasets, io

    return datasets.ImageFolder(
        folder, v2_recipe(), loader=lambda path: io.decode_image(path, mode="RGB")
    )


def through_spdl(dataset: Any, batch_size: int, threads: int) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    builder: Any = PipelineBuilder().add_source(torch.randperm(len(dataset)).tolist())
    builder = builder.pipe(dataset.__getitem__, concurrency=threads).aggregate(batch_size)
    before = torch.get_num_threads()
    torch.set_num_threads(1)  # As in torch's workers.
    pipeline = builder.pipe(default_collate).add_sink(2).build(num_threads=threads + 1)
    try:
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()
    finally:
        torch.set_num_threads(before)
