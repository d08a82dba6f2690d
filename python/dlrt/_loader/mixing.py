"""torchvision's MixUp and CutMix as C++'s `BatchMix`."""

from collections.abc import Iterator
from typing import Any

import torch

from dlrt import _C
from dlrt._sources.torchvision_ops import flattened, kind_of

_KINDS = ("MixUp", "CutMix", "Identity")


def _choices(transform: Any, weight: float) -> Iterator[tuple[Any, float]]:
    """Each mix that may be applied, with its chance."""
    parts = flattened(transform)
    kind = kind_of(parts[0]) if len(parts) == 1 else ""
    if kind in _KINDS:
        getter = getattr(parts[0], "_labels_getter", None)
        if getter is not None and not getattr(getter, "__module__", "").startswith("torchvision."):
            raise ValueError(
                "mix takes the labels from the batch's second place, and no labels_getter. "
                "Reorder the sample, or mix the batch in your loop."
            )
        yield parts[0], weight
    elif kind == "RandomChoice":
        inner = parts[0].transforms
        shares = parts[0].p or [1] * len(inner)
        for each, share in zip(inner, shares, strict=True):
            yield from _choices(each, weight * share / sum(shares))
    elif kind == "RandomApply" and len(parts[0].transforms) == 1:
        yield from _choices(parts[0].transforms[0], weight * parts[0].p)
        yield torch.nn.Identity(), weight * (1 - parts[0].p)
    else:
        raise TypeError(
            "mix must be torchvision's MixUp or CutMix, a RandomChoice of those or a RandomApply "
            f"of one, not {transform!r}. Apply anything else to the batch in your loop."
        )


class Mixer:
    def __init__(self, transform: Any) -> None:
        found = list(_choices(transform, 1))
        classes = {getattr(each, "num_classes", None) for each, _ in found} - {None}
        if len(classes) > 1:
            raise ValueError(f"every MixUp and CutMix needs the same num_classes, not {classes}")
        choices = [
            (_KINDS.index(kind_of(e)), getattr(e, "alpha", 1), weight) for e, weight in found
        ]
        self._native = _C.BatchMix(choices, next(iter(classes), None) or 0)

    def __call__(self, batch: Any, key: int) -> list[Any]:
        images, labels, *rest = (
            batch if isinstance(batch, list | tuple) and batch[1:] else [None] * 2
        )
        if not (isinstance(images, torch.Tensor) and isinstance(labels, torch.Tensor)):
            raise TypeError(
                "mix needs batches that start with a tensor of images and one of labels. Mix "
                "Views and dicts in your loop."
            )
        return [*self._native(images, labels, key), *rest]
