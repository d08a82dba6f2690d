import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch

from dlrt import _C
from dlrt._checks import as_int
from dlrt._log import logger
from dlrt._sources import Source
from dlrt._sources.patterns import PathLike, expand
from dlrt._sources.transforms import ImageTransform, Transform, Views, choice
from dlrt._sources.view_plan import plan_views
from dlrt._world import rank_and_size

CLASSES_FILE = "classes.json"
_MAX_PIXELS = 178_956_970  # Pillow's limit.


class _Images(Source):
    _native: _C.Images

    def __init__(self, transform: Transform | None, on_error: str, max_pixels: int) -> None:
        self._transform = transform
        self._plans = plan_views(transform)
        self._skips = bool(choice("on_error", on_error, ("raise", "skip")))
        self._max_pixels = as_int("max_pixels", max_pixels)
        self._native = self._open()  # type: ignore[assignment]
        obstacles = dict.fromkeys(plan.obstacle for plan in self._plans if plan.obstacle)
        if obstacles and rank_and_size()[0] == 0:
            logger.info("%s. A loader reads these images in processes.", "; ".join(obstacles))

    @property
    def transform(self) -> Transform | None:
        """The transform that was given, or None."""
        return self._transform

    @functools.cached_property
    def targets(self) -> list[int]:
        """The label of each sample."""
        return list(map(self._native.label, range(len(self))))

    def __getitem__(self, index: int) -> tuple[Any, int]:
        """With no transform, the whole image as uint8. A random one uses torch's generator."""
        key = index = self._checked(index)
        if self._transform is None:
            return self._native.whole(index, key)
        if not isinstance(self._transform, ImageTransform) or self._transform.resize is None:
            key = int(torch.randint(2**62, (), device="cpu"))
        tensors, label = self._native.views(index, key)
        views = [plan.finish(tensor) for plan, tensor in zip(self._plans, tensors, strict=True)]
        return views if isinstance(self._transform, Views) else views[0], label

    def _reads_natively(self) -> bool:
        is_native = bool(self._plans) and not any(plan.obstacle for plan in self._plans)
        return is_native and super()._reads_natively()

    def _require_unchanged(self) -> None:
        if [each.stage for each in plan_views(self._transform)] != [
            each.stage for each in self._plans
        ]:
            raise RuntimeError(
                "the transform has been changed since this dataset was made, which its native "
                "operations cannot follow. Make a new dataset and loader with the new transform."
            )

    def _options(self) -> _C.ImageOptions:
        views = [plan.native() for plan in self._plans]
        return _C.ImageOptions(
            views[0] if views else None, self._skips, self._max_pixels, views[1:]
        )


class ImageFolder(_Images):
    """A dataset of images in one folder per class, like torchvision's `ImageFolder`.

    It reads JPEG, PNG, WebP and BMP, and has torchvision's classes, order and labels, except that
    it ignores hidden files and folders. A sample is `(image, label)`.

    Args:
        root: The folder that contains the class folders.
        transform: A torchvision transform, an `ImageTransform`, a `Recipe` or `Views`. With None,
            a sample is the whole image as uint8.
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
        transform: Transform | None = None,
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
        transform: A torchvision transform, an `ImageTransform`, a `Recipe` or `Views`. With None,
            a sample is the whole image as uint8.
        on_error: What to do with an image that cannot be decoded. "raise" raises an error. "skip"
            warns, and uses another image in its place.
        max_pixels: An image with more pixels than this counts as one that cannot be decoded.

    Attributes:
        paths: The tar files that were found.
    """

    def __init__(
        self,
        pattern: PathLike | Iterable[PathLike],
        transform: Transform | None = None,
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
