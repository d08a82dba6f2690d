"""What an image source takes as its transform."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from dlrt import _C
from dlrt._checks import as_float, as_int


def choice(name: str, value: object, choices: tuple[str, ...]) -> int:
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

    def _to_native(
        self, operations: list[_C.Operation] | None = None, channels: int = 3
    ) -> _C.ImageTransform:
        """`operations` take the place of its own crop."""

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
            choice("interpolation", self.interpolation, ("bilinear", "bicubic")),
            numbers("mean", 3),
            numbers("std", 3),
            choice("normalize", self.normalize, ("host", "device", "none")),
            bool(self.channels_last),
            bool(self.exif_orientation),
            bool(self.reduced_decode),
            operations,
            channels,
        )


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A torchvision transform, with options of dlrt's. Without those, pass the transform itself.

    Args:
        transform: A `Compose`, or any other function of a Pillow image.
        channels_last: Whether batches use the channels-last memory format. This needs a transform
            that runs natively throughout.
        exif_orientation: Whether to rotate a JPEG upright according to its EXIF data.
        reduced_decode: Whether to decode a large JPEG at 1/2, 1/4 or 1/8 of its size when that
            leaves enough pixels. This is faster, but gives slightly different pixels.
    """

    transform: Callable[[Any], Any]
    _: dataclasses.KW_ONLY
    channels_last: bool = False
    exif_orientation: bool = False
    reduced_decode: bool = False


class Views:
    """Several transforms of each image from one decode, as SimCLR and DINO need.

    A sample is then `([view, …], label)`, and a batch is `[[views, …], labels]`.

    Args:
        *transforms: One for each view. A transform that is given twice draws twice.

    Attributes:
        transforms: The transforms, as a tuple.
    """

    def __init__(self, *transforms: ImageTransform | Recipe | Callable[[Any], Any]) -> None:
        if not transforms:
            raise ValueError("Views needs at least one transform")
        self.transforms = transforms


Transform = ImageTransform | Recipe | Views | Callable[[Any], Any]
