import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from dlrt import _C
from dlrt._checks import as_float, as_int
from dlrt._sources import Source
from dlrt._sources.patterns import PathLike, expand

CLASSES_FILE = "classes.json"
_MAX_PIXELS = 178_956_970  # Pillow's limit.


def _choice(name: str, value: object, choices: tuple[str, ...]) -> int:
    word = getattr(value, "value", value)  # torchvision's InterpolationMode is an enum of words.
    if word not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices.index(word)


def _several(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if len(values) not in (1, count):
        raise ValueError(f"{name} must be one number or {count} numbers, not {value!r}")
    return values * (count // len(values))


@dataclasses.dataclass(frozen=True)
class ImageTransform:
    """Turns an image of any size into a tensor of a fixed size. Create one with `train` or `eval`.

    Args:
        size: The size of the output, as one number or `(height, width)`.
        resize: If given, the shorter side is resized to this and the centre is cropped, as in
            `eval`. If None, the crop and the flip are random, as in `train`.
        scale: The range of the random crop's area, as a fraction of the image's area.
        ratio: The range of the random crop's aspect ratio (width / height).
        flip: The probability of a horizontal flip.
        interpolation: "bilinear" or "bicubic", or torchvision's `InterpolationMode` for either.
            Both are antialiased.
        mean: The mean to subtract from pixels in [0, 1], as one number or one per channel. The
            default is ImageNet's.
        std: The standard deviation to divide by, in the same form as `mean`.
        normalize: Where to convert to float and normalize. "host" does it on the CPU. "device"
            copies uint8 to the loader's device and does it there. "none" gives uint8.
        channels_last: Whether batches use the channels-last memory format.
        exif_orientation: Whether to rotate a JPEG upright according to its EXIF data.
        reduced_decode: Whether to decode a large JPEG at 1/2, 1/4 or 1/8 of its size when that
            leaves enough pixels. This is faster, but gives slightly different pixels.
    """

    size: int | Sequence[int]
    _: dataclasses.KW_ONLY
    resize: int | None = None
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    flip: float = 0.5
    interpolation: Any = "bilinear"
    mean: float | Sequence[float] = (0.485, 0.456, 0.406)
    std: float | Sequence[float] = (0.229, 0.224, 0.225)
    normalize: Literal["host", "device", "none"] = "host"
    channels_last: bool = False
    exif_orientation: bool = False
    reduced_decode: bool = False

    @classmethod
    def train(cls, size: int | Sequence[int], **options: Any) -> "ImageTransform":
        """Like torchvision's RandomResizedCrop, RandomHorizontalFlip, ToTensor and Normalize.

        Args:
            size: The size of the output, as one number or `(height, width)`.
            **options: Any other argument of `ImageTransform`, except `resize`.

        Returns:
            A random transform for training.
        """
        return cls(size, resize=None, **options)

    @classmethod
    def eval(
        cls, size: int | Sequence[int], resize: int | None = None, **options: Any
    ) -> "ImageTransform":
        """Like torchvision's Resize, CenterCrop, ToTensor and Normalize.

        Args:
            size: The size of the output, as one number or `(height, width)`.
            resize: The length that the shorter side is resized to before cropping. The default is
                `size / 0.875`, which is 256 for 224.
            **options: Any other argument of `ImageTransform`, except `scale`, `ratio` and `flip`.

        Returns:
            A deterministic transform for evaluation.
        """
        if random := options.keys() & {"scale", "ratio", "flip"}:
            raise TypeError(f"{min(random)} is an option of ImageTransform.train, not of eval")
        if resize is None:
            resize = round(max(as_int("size", side) for side in _several("size", size, 2)) / 0.875)
        return cls(size, resize=resize, **options)

    def __post_init__(self) -> None:
        self._to_native()

    def _to_native(self) -> _C.ImageTransform:
        def numbers(name: str, count: int) -> list[float]:
            return [as_float(name, value) for value in _several(name, getattr(self, name), count)]

        height, width = (as_int("size", side) for side in _several("size", self.size, 2))
        return _C.ImageTransform(
            height,
            width,
            as_int("resize", self.resize),
            numbers("scale", 2),
            numbers("ratio", 2),
            as_float("flip", self.flip),
            _choice("interpolation", self.interpolation, ("bilinear", "bicubic")),
            numbers("mean", 3),
            numbers("std", 3),
            _choice("normalize", self.normalize, ("host", "device", "none")),
            bool(self.channels_last),
            bool(self.exif_orientation),
            bool(self.reduced_decode),
        )


class _Images(Source):
    _native: _C.Images

    def __init__(self, transform: ImageTransform | None, on_error: str, max_pixels: int) -> None:
        if not isinstance(transform, ImageTransform | None):
            raise TypeError(
                f"transform must be a dlrt.data.ImageTransform, not a {type(transform).__name__}. "
                "For other transforms, give dlrt.DataLoader torchvision's own ImageFolder."
            )
        self._transform = transform
        self._skips = bool(_choice("on_error", on_error, ("raise", "skip")))
        self._max_pixels = as_int("max_pixels", max_pixels)
        self._native = self._open()  # type: ignore[assignment]

    @property
    def transform(self) -> ImageTransform | None:
        """The transform that was given, or None."""
        return self._transform

    @functools.cached_property
    def targets(self) -> list[int]:
        """The label of each sample."""
        return list(map(self._native.label, range(len(self))))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        """With no transform, the whole image as uint8. A random one uses torch's generator."""
        if self._transform is None:
            return self._native.whole(self._checked(index), self._checked(index))
        is_random = self._transform.resize is None
        key = int(torch.randint(2**62, (), device="cpu")) if is_random else self._checked(index)
        image, label = self._sample(index, key)
        return image, int(label)

    def _reads_natively(self) -> bool:
        return self._transform is not None and super()._reads_natively()

    def _options(self) -> _C.ImageOptions:
        transform = self._transform._to_native() if self._transform else None
        return _C.ImageOptions(transform, self._skips, self._max_pixels)


class ImageFolder(_Images):
    """A dataset of images in one folder per class, like torchvision's `ImageFolder`.

    It reads JPEG, PNG, WebP and BMP, and has torchvision's classes, order and labels, except that
    it ignores hidden files and folders. A sample is `(image, label)`.

    Args:
        root: The folder that contains the class folders.
        transform: How to crop, resize and normalize. With None, a sample is the whole image as
            uint8.
        on_error: What to do with a file that cannot be decoded. "raise" raises an error. "skip"
            warns, and uses another image in its place.
        max_pixels: An image with more pixels than this counts as a file that cannot be decoded.
        allow_empty: Whether a class folder may have no images.

    Attributes:
        root: The absolute path of the folder.
        classes: The class names, in the order of their labels.
        class_to_idx: The label of each class name.
    """

    def __init__(
        self,
        root: PathLike,
        transform: ImageTransform | None = None,
        *,
        on_error: Literal["raise", "skip"] = "raise",
        max_pixels: int = _MAX_PIXELS,
        allow_empty: bool = False,
    ) -> None:
        self.root = Path(root).expanduser().absolute()
        self._allow_empty = bool(allow_empty)
        super().__init__(transform, on_error, max_pixels)

    @functools.cached_property
    def samples(self) -> list[tuple[str, int]]:
        """Each file's path and label."""
        paths = (os.fsdecode(self._native.name(index)) for index in range(len(self)))
        return list(zip(paths, self.targets, strict=True))

    def _open(self) -> _C.Source:
        native = _C.ImageFolder(self.root, self._options(), self._allow_empty)
        self.classes = list(map(os.fsdecode, native.classes()))
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        return native


def _read_classes(path: Path) -> list[str]:
    """A list of names; or a dict from each name to its label, or the other way."""
    advice = 'Make it a list of the names in the order of their labels, as ["cat", "dog"].'
    try:
        names = json.loads(path.read_bytes())
        if isinstance(names, dict):
            pairs = (pair if isinstance(pair[1], str) else pair[::-1] for pair in names.items())
            by_label = {int(label): name for label, name in pairs}
            names = [by_label.get(label) for label in range(len(names))]
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}. {advice}") from None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{path} does not give a name for each label from 0 on. {advice}")
    return names


class ImageShards(_Images):
    """A dataset of images in WebDataset tar files, read with random access.

    Each image has a `.cls` file of the same name that holds its label. `dlrt pack` creates such
    shards from an image folder. A sample is `(image, label)`, and the label is -1 if the shards
    have no `.cls` files.

    Args:
        pattern: A file, a folder, a glob such as "train-*.tar", a range such as
            "train-{000..127}.tar", or a list of those. The files must not be compressed.
        transform: How to crop, resize and normalize. With None, a sample is the whole image as
            uint8.
        on_error: What to do with an image that cannot be decoded. "raise" raises an error. "skip"
            warns, and uses another image in its place.
        max_pixels: An image with more pixels than this counts as one that cannot be decoded.

    Attributes:
        paths: The tar files that were found.
    """

    def __init__(
        self,
        pattern: PathLike | Iterable[PathLike],
        transform: ImageTransform | None = None,
        *,
        on_error: Literal["raise", "skip"] = "raise",
        max_pixels: int = _MAX_PIXELS,
    ) -> None:
        self.paths = expand(pattern, ("*.tar",))
        super().__init__(transform, on_error, max_pixels)

    @functools.cached_property
    def classes(self) -> list[str] | None:
        """The class names from the `classes.json` beside the first shard, or None without one."""
        path = self.paths[0].with_name(CLASSES_FILE)
        return _read_classes(path) if path.exists() else None

    def _open(self) -> _C.Source:
        return _C.ImageShards(self.paths, self._options())
