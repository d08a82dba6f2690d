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
from dlrt._sources import Source, stream_options
from dlrt._sources.patterns import PathLike, expand, locations
from dlrt._sources.transforms import Transform, Views, choice
from dlrt._sources.view_plan import plan_views
from dlrt._world import rank_and_size

CLASSES_FILE = "classes.json"
_MAX_PIXELS = 178_956_970  # Pillow's limit.


class _Images(Source):
    _native: _C.Images
    _stream = stream_options(None, None, None)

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

    @transform.setter
    def transform(self, _: object) -> None:
        raise AttributeError(
            "a source keeps its transform. Make a second source with the other one, and take the "
            "same Subset of it."
        )

    @functools.cached_property
    def targets(self) -> list[int]:
        """The label of each sample."""
        return list(map(self._native.label, range(len(self))))

    def __getitem__(self, index: int) -> tuple[Any, int]:
        """With no transform, the whole image as uint8. A random one uses torch's generator."""
        key = index = self._checked(index)
        self._require_unchanged([index])
        if self._transform is None:
            return self._native.whole(index, key)
        if any(plan.is_random() for plan in self._plans):
            key = int(torch.randint(2**62, (), device="cpu"))
        tensors, label = self._native.views(index, key)
        views = [plan.finish(tensor) for plan, tensor in zip(self._plans, tensors, strict=True)]
        return views if isinstance(self._transform, Views) else views[0], label

    def _reads_natively(self) -> bool:
        is_native = bool(self._plans) and not any(plan.obstacle for plan in self._plans)
        return is_native and super()._reads_natively()

    def _has_views(self) -> bool:
        return isinstance(self._transform, Views)

    def _require_unchanged(self, indices: Iterable[int] | None = None) -> None:
        if super()._reads_natively():  # A subclass may have its own use for these attributes.
            self._require_own_samples(range(len(self)) if indices is None else indices)
        if plan_views(self._transform) != self._plans:
            raise RuntimeError(
                "the transform has been changed since this dataset was made, which its native "
                "operations cannot follow. Make a new dataset and loader with the new transform."
            )

    def _require_own_samples(self, indices: Iterable[int]) -> None:
        """torchvision's datasets follow changes to these attributes."""
        if vars(self).get("target_transform") is not None:
            raise RuntimeError("a source has no target_transform. Change the labels in your loop.")
        if (samples := vars(self).get("samples")) is not None and (
            len(samples) != len(self)
            or any(tuple(samples[index]) != self._file_and_label(index) for index in indices)
        ):
            raise RuntimeError(
                "samples has been changed, which a source does not follow. Choose samples with "
                "torch.utils.data.Subset, and change labels in your loop."
            )

    def _file_and_label(self, index: int) -> tuple[str, int]:
        return os.fsdecode(self._native.name(index)), self._native.label(index)

    def _options(self) -> _C.ImageOptions:
        views = [plan.native() for plan in self._plans]
        return _C.ImageOptions(
            views[0] if views else None,
            self._skips,
            self._max_pixels,
            views[1:],
            _C.StreamOptions(*self._stream),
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
        return list(map(self._file_and_label, range(len(self))))

    def _open(self) -> _C.Source:
        native = _C.ImageFolder(self.root, self._options(), self._allow_empty)
        self.classes = list(map(os.fsdecode, native.classes()))
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        return native


def _read_classes(path: str, text: bytes) -> list[str]:
    """A list of names; or a dict from each name to its label, or the other way."""
    advice = 'Make it a list of the names in the order of their labels, as ["cat", "dog"].'
    try:
        names = json.loads(text)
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
            "train-{000..127}.tar", or a list of those. The files must not be compressed. They
            may be `s3://` URLs, once `dlrt pack` or `dlrt index` has indexed their folder.
        transform: A torchvision transform, an `ImageTransform`, a `Recipe` or `Views`. With None,
            a sample is the whole image as uint8.
        on_error: What to do with an image that cannot be decoded. "raise" raises an error. "skip"
            warns, and uses another image in its place.
        max_pixels: An image with more pixels than this counts as one that cannot be decoded.
        cache_dir: Where to keep downloads from S3. A host's ranks and sources may share it.
            The default is on the instance store, or else in the user's cache.
        cache_bytes: The most that `cache_dir` holds. The default is half of the disk's free space.
        index: The `s3://` URL that was given to `dlrt index --out`, if it is not beside the shards.

    Attributes:
        paths: The tar files or URLs that were found.
    """

    def __init__(
        self,
        pattern: PathLike | Iterable[PathLike],
        transform: Transform | None = None,
        *,
        on_error: Literal["raise", "skip"] = "raise",
        max_pixels: int = _MAX_PIXELS,
        cache_dir: PathLike | None = None,
        cache_bytes: int | None = None,
        index: str | None = None,
    ) -> None:
        self.paths = expand(pattern, ("*.tar",))
        self._stream = stream_options(cache_dir, cache_bytes, index)
        super().__init__(transform, on_error, max_pixels)

    @functools.cached_property
    def classes(self) -> list[str] | None:
        """The class names from the `classes.json` beside the first shard, or None without one."""
        if isinstance(first := self.paths[0], str):
            place = f"{first.rpartition('/')[0]}/{CLASSES_FILE}"
            text = _C.read_object(*place.rsplit("/", 1))
        else:
            path = first.with_name(CLASSES_FILE)
            place, text = str(path), path.read_bytes() if path.exists() else None
        return None if text is None else _read_classes(place, text)

    def _open(self) -> _C.Source:
        native = _C.ImageShards(self.paths, self._options())
        self.paths = locations(native.locations())
        return native
