"""torchvision's transforms, v1 and v2, as C++'s operations. Nothing here imports torchvision."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from dlrt import _C

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
"""By Pillow's numbers."""
_PAD_MODES = ("constant", "edge", "reflect", "symmetric")
_AUGMENTATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color"),
    *("Contrast", "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize", "Invert"),
)
Triple = tuple[float, ...]


class NotNative(Exception):
    """Its text, if any, says why."""


class Op(NamedTuple):
    """A function of `_C.ops` and its arguments, which can be compared."""

    name: str
    arguments: tuple[Any, ...] = ()

    def build(self) -> _C.Operation:
        def built(value: Any) -> Any:
            return [op.build() for op in value] if isinstance(value, _Ops) else value

        operation: _C.Operation = getattr(_C.ops, self.name)(*map(built, self.arguments))
        return operation


class _Ops(tuple[Op, ...]):
    pass


@dataclass(frozen=True)
class Stage:
    """What the image is at one point of a recipe, and the operations that lead there."""

    ops: tuple[Op, ...] = ()
    form: Literal["pillow", "bytes", "floats"] = "pillow"
    size: tuple[int, ...] | None = None
    """Height and width, if they are the same for every image."""
    channels: int = 3
    mean: Triple = (0, 0, 0)
    std: Triple = (1, 1, 1)
    """Floats are `(pixel / 255 - mean) / std`."""
    erasings: tuple[Op, ...] = ()
    """Of floats, which are done last."""
    is_wrapped: bool = False
    """Whether it is a `tv_tensors.Image`, which v2 treats otherwise than a plain tensor."""

    def is_random(self) -> bool:
        fixed = ("Resize", "ResizeShorterSide", "CenterCrop", "Pad", "Grayscale")
        return any(op.name not in fixed for op in self.ops + self.erasings)

    def then(self, name: str, *arguments: Any, **changes: Any) -> "Stage":
        if self.erasings:
            raise NotNative("after erasing")
        return replace(self, ops=(*self.ops, Op(name, arguments)), **changes)


def kind_of(transform: Any) -> str:
    """The name of a class of torchvision's own. A subclass or a hook may do anything."""
    kind = type(transform)
    if any(getattr(transform, hooks, None) for hooks in ("_forward_hooks", "_forward_pre_hooks")):
        return ""
    if kind.__module__.startswith("torchvision.transforms") or kind in (
        torch.nn.Sequential,
        torch.nn.Identity,
    ):
        return kind.__name__
    return ""


def flattened(transform: Any) -> list[Any]:
    if kind_of(transform) not in ("Compose", "Sequential"):
        return [transform]
    return [
        leaf for part in getattr(transform, "transforms", transform) for leaf in flattened(part)
    ]


def translate(transform: Any, stage: Stage) -> Stage:
    """Raises `NotNative` unless C++ gives what torchvision would."""
    for each in flattened(transform):
        name = kind_of(each)
        if name not in _ON_ANY and name not in _ON_PIXELS:
            raise NotNative
        if name in _ON_PIXELS and stage.form == "floats":
            raise NotNative("on floats")
        stage = (_ON_ANY.get(name) or _ON_PIXELS[name])(each, stage)
    return stage


def _is_v2(transform: Any) -> bool:
    return ".v2" in type(transform).__module__


def _pair(value: Any) -> tuple[Any, ...]:
    values = (value,) if isinstance(value, numbers.Number) else tuple(value)
    return values * 2 if len(values) == 1 else values


def _triple(value: Any, stage: Stage) -> Triple:
    values = np.asarray(value, float).ravel().tolist()
    if len(values) not in (1, stage.channels):
        raise NotNative(f"with {len(values)} values for {stage.channels} channel(s)")
    return tuple(values * (3 // len(values)))


def _filter(transform: Any, stage: Stage, *, resizes: bool) -> _C.Interpolation:
    given = getattr(transform.interpolation, "value", transform.interpolation)
    name = _FILTERS.get(given, given)
    if resizes and stage.form != "pillow":
        # On a tensor, "nearest" is a little off the centre.
        is_antialiased = transform.antialias is True and name in ("bilinear", "bicubic")
        if not (is_antialiased or name == "nearest-exact"):
            raise NotNative("on a tensor, without antialiasing")
    name = "nearest" if name == "nearest-exact" and resizes else name
    if name not in _C.Interpolation.__members__ or (name == "lanczos" and not resizes):
        raise NotNative(f"with {name} interpolation")
    if not resizes and stage.form != "pillow" and name != "nearest":
        raise NotNative("on a tensor, where it blends the edges")
    return _C.Interpolation.__members__[name]


def _fill(value: Any, stage: Stage) -> tuple[int, ...]:
    if not isinstance(value, numbers.Number | Sequence | None):
        raise NotNative("with a fill for each type")
    values = _triple(0 if value is None else value, stage)
    if stage.form == "floats":
        scaled = zip(values, stage.mean, stage.std, strict=True)
        values = tuple(round(255 * (each * std + mean)) for each, mean, std in scaled)
        if any(stage.mean) or (any(values) and stage.std != (1, 1, 1)):
            raise NotNative("after Normalize")
    if not all(0 <= each < 256 for each in values):
        raise NotNative(f"with the fill {value}")
    return tuple(map(int, values))


def _sides(padding: Any) -> tuple[int, ...]:
    """Left, top, right and bottom."""
    sides = _pair(padding or 0)
    if min(sides) < 0:
        raise NotNative("with negative padding")
    return tuple(map(int, sides * (4 // len(sides))))


def _with_shorter_side(size: tuple[int, ...], short: int, most: int | None) -> tuple[int, int]:
    long = int(short * max(size) / min(size))
    if most is not None and long > most:
        short, long = int(most * short / long), most
    return (long, short) if size[1] <= size[0] else (short, long)


def _resize(t: Any, stage: Stage) -> Stage:
    how = _filter(t, stage, resizes=True)
    if t.size is None:
        raise NotNative("without a size")
    if isinstance(t.size, int) or len(t.size) == 1:
        side = _pair(t.size)[0]
        size = stage.size and _with_shorter_side(stage.size, side, t.max_size)
        return stage.then("ResizeShorterSide", side, t.max_size, how, size=size)
    return stage.then("Resize", *t.size, how, size=tuple(t.size))


def _resized_crop(t: Any, stage: Stage) -> Stage:
    size, how = _pair(t.size), _filter(t, stage, resizes=True)
    return stage.then("RandomResizedCrop", *size, tuple(t.scale), tuple(t.ratio), how, size=size)


def _center_crop(t: Any, stage: Stage) -> Stage:
    size = _pair(t.size)
    if stage.size is None or any(want > have for want, have in zip(size, stage.size, strict=True)):
        _fill(0, stage)
    return stage.then("CenterCrop", *size, size=size)


def _random_crop(t: Any, stage: Stage) -> Stage:
    sides, size = _sides(t.padding), _pair(t.size)
    if _is_v2(t):  # It keeps them as left, right, top and bottom.
        sides = sides[0], sides[2], sides[1], sides[3]
    if t.pad_if_needed and t.padding_mode != "constant" and any(sides) and not _is_v2(t):
        raise NotNative("with both padding and pad_if_needed")
    fill = _fill(t.fill, stage) if t.pad_if_needed or any(sides) else (0, 0, 0)
    mode = _PAD_MODES.index(t.padding_mode)
    return stage.then("RandomCrop", *size, sides, fill, mode, bool(t.pad_if_needed), size=size)


def _pad(t: Any, stage: Stage) -> Stage:
    left, top, right, bottom = sides = _sides(t.padding)
    size = stage.size and (top + stage.size[0] + bottom, left + stage.size[1] + right)
    return stage.then(
        "Pad", sides, _fill(t.fill, stage), _PAD_MODES.index(t.padding_mode), size=size
    )


def _warp(t: Any, stage: Stage, degrees: Any, translate: Any, scale: Any, shear: Any) -> Stage:
    shears = (*(shear or ()), 0, 0, 0, 0)
    ranges = degrees, translate or (0, 0), scale or (1, 1), shears[:2], shears[2:4]
    how, center = _filter(t, stage, resizes=False), t.center and tuple(t.center)
    return stage.then("RandomAffine", *map(tuple, ranges), how, _fill(t.fill, stage), center)


def _rotation(t: Any, stage: Stage) -> Stage:
    if t.expand:
        raise NotNative("with expand=True")
    return _warp(t, stage, sorted(-each for each in t.degrees), None, None, None)


def _jitter(t: Any, stage: Stage) -> Stage:
    factors = (tuple(each or (1, 1)) for each in (t.brightness, t.contrast, t.saturation))
    return stage.then("ColorJitter", *factors, tuple(t.hue or (0, 0)), stage.form == "pillow")


def _sometimes(name: str, *attributes: str) -> Callable[[Any, Stage], Stage]:
    def add(t: Any, stage: Stage) -> Stage:
        op = Op(name, tuple(getattr(t, each) for each in attributes))
        if name == "AdjustSharpness" and t.sharpness_factor < 0:
            raise NotNative("with a negative factor")
        return stage.then("RandomApply", _Ops([op]), t.p)

    return add


def _augment(name: str, *attributes: str) -> Callable[[Any, Stage], Stage]:
    def add(t: Any, stage: Stage) -> Stage:
        arguments = [getattr(t, each) for each in attributes]
        if name == "AutoAugment":
            policy = t._policies if _is_v2(t) else t.policies
            arguments = [
                [[(_AUGMENTATIONS.index(a), p, m or 0) for a, p, m in steps] for steps in policy]
            ]
        return stage.then(name, *arguments, _filter(t, stage, resizes=False), _fill(t.fill, stage))

    return add


def _erasing(t: Any, stage: Stage) -> Stage:
    is_noise = t.value is None or isinstance(t.value, str)
    if stage.form == "pillow" and not _is_v2(t):
        raise NotNative("before ToTensor")
    if is_noise and stage.form != "floats":
        raise NotNative("with noise in bytes")
    value = _triple(0 if is_noise else t.value, stage)
    arguments = t.p, tuple(t.scale), tuple(t.ratio), value, (float(is_noise),) * 3
    if stage.form != "floats":
        return stage.then("RandomErasing", *arguments, False)
    return replace(stage, erasings=(*stage.erasings, Op("RandomErasing", (*arguments, True))))


def _normalize(t: Any, stage: Stage) -> Stage:
    if stage.form != "floats":
        raise NotNative("before the image is of floats")
    mean, std = _triple(t.mean, stage), _triple(t.std, stage)

    def normalized(op: Op) -> Op:
        *draws, value, noise, is_last = op.arguments
        value = tuple((v - m) / s for v, m, s in zip(value, mean, std, strict=True))
        return Op(
            op.name, (*draws, value, tuple(n / s for n, s in zip(noise, std, strict=True)), is_last)
        )

    return replace(
        stage,
        mean=tuple(
            old + new * scale for old, new, scale in zip(stage.mean, mean, stage.std, strict=True)
        ),
        std=tuple(old * new for old, new in zip(stage.std, std, strict=True)),
        erasings=tuple(map(normalized, stage.erasings)),
    )


def _to_dtype(t: Any, stage: Stage) -> Stage:
    if stage.form == "pillow" and kind_of(t) == "ToDtype":
        return stage  # It passes Pillow's images over.
    if stage.form == "bytes" and t.dtype == torch.float32:
        return replace(stage, form="floats", std=(1 if getattr(t, "scale", True) else 1 / 255,) * 3)
    if (stage.form, t.dtype) in (("bytes", torch.uint8), ("floats", torch.float32)):
        return stage
    raise NotNative(f"to {t.dtype}")


def _converting(form: Any, *sources: str) -> Callable[[Any, Stage], Stage]:
    def convert(t: Any, stage: Stage) -> Stage:
        wraps = kind_of(t) == "ToImage"
        if stage.form in sources and getattr(t, "mode", None) is None:
            return replace(stage, form=form, is_wrapped=wraps)
        if _is_v2(t) and form != "pillow":
            return replace(stage, is_wrapped=stage.is_wrapped or wraps)
        raise NotNative("on this kind of image")

    return convert


def _preset(t: Any, stage: Stage) -> Stage:
    """What a pretrained model's `weights.transforms()` gives."""
    stage = stage.then("ResizeShorterSide", t.resize_size[0], None, _filter(t, stage, resizes=True))
    size = _pair(t.crop_size)
    return _normalize(t, stage.then("CenterCrop", *size, size=size, form="floats"))


def _container(t: Any, stage: Stage) -> Stage:
    name, bare = kind_of(t), replace(stage, ops=())
    parts = list(t.transforms)
    if name == "RandomApply":
        end = bare
        for part in parts:
            end = translate(part, end)
        ends, outcomes = [end], [end, *([bare] if t.p < 1 else [])]
    else:
        # In a random order, no part can count on the size that the others leave.
        ends = outcomes = [
            translate(part, bare if name == "RandomChoice" else replace(bare, size=None))
            for part in parts
        ]
    if any(each.erasings != bare.erasings for each in ends):
        raise NotNative("around the erasing of floats")
    if any(replace(each, ops=(), size=bare.size) != bare for each in ends):
        raise NotNative("around a change of type or of channels")
    sizes = {each.size for each in outcomes}
    if name == "RandomOrder":
        keeps_size = all(translate(part, bare).size == bare.size for part in parts)
        sizes = {bare.size if keeps_size else None}
    size = sizes.pop() if len(sizes) == 1 else None
    if name == "RandomApply":
        return stage.then(name, _Ops(ends[0].ops), t.p, size=size)
    choices = _Ops(Op("RandomApply", (_Ops(each.ops), 1.0)) for each in ends)
    return stage.then(
        name, choices, *([list(t.p or ())] if name == "RandomChoice" else []), size=size
    )


_ON_ANY: dict[str, Callable[[Any, Stage], Stage]] = {
    "Resize": _resize,
    "RandomResizedCrop": _resized_crop,
    "CenterCrop": _center_crop,
    "RandomCrop": _random_crop,
    "Pad": _pad,
    "RandomHorizontalFlip": lambda t, stage: stage.then("RandomHorizontalFlip", t.p),
    "RandomVerticalFlip": lambda t, stage: stage.then("RandomVerticalFlip", t.p),
    "RandomRotation": _rotation,
    "RandomAffine": lambda t, stage: _warp(t, stage, t.degrees, t.translate, t.scale, t.shear),
    "GaussianBlur": lambda t, stage: stage.then(
        "GaussianBlur", tuple(t.kernel_size), _pair(t.sigma)
    ),
    "RandomErasing": _erasing,
    "RandomApply": _container,
    "RandomChoice": _container,
    "RandomOrder": _container,
    "ToTensor": _converting("floats", "pillow"),
    "PILToTensor": _converting("bytes", "pillow"),
    "ToImage": _converting("bytes", "pillow"),
    "ToPILImage": _converting("pillow", "bytes"),
    "ToDtype": _to_dtype,
    "ConvertImageDtype": _to_dtype,
    "Normalize": _normalize,
    "ToPureTensor": lambda _, stage: replace(stage, is_wrapped=False),
    "Identity": lambda _, stage: stage,
}

_ON_PIXELS: dict[str, Callable[[Any, Stage], Stage]] = {
    "ColorJitter": _jitter,
    "Grayscale": lambda t, stage: stage.then("Grayscale", channels=t.num_output_channels),
    "RGB": lambda _, stage: replace(stage, channels=3),
    "RandomGrayscale": _sometimes("Grayscale"),
    "RandomInvert": lambda t, stage: stage.then("RandomApply", _Ops([Op("Solarize", (0,))]), t.p),
    "RandomSolarize": _sometimes("Solarize", "threshold"),
    "RandomPosterize": _sometimes("Posterize", "bits"),
    "RandomEqualize": _sometimes("Equalize"),
    "RandomAutocontrast": _sometimes("Autocontrast"),
    "RandomAdjustSharpness": _sometimes("AdjustSharpness", "sharpness_factor"),
    "TrivialAugmentWide": _augment("TrivialAugmentWide", "num_magnitude_bins"),
    "RandAugment": _augment("RandAugment", "num_ops", "magnitude", "num_magnitude_bins"),
    "AutoAugment": _augment("AutoAugment"),
    "ImageClassification": _preset,
}
"""These truncate to bytes, which torchvision does not do to floats."""
