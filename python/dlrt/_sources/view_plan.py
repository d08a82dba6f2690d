"""How one view of an image is made: what C++ does, and what is left for Python."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from dlrt import _C
from dlrt._sources.torchvision_ops import NotNative, Stage, flattened, kind_of, translate
from dlrt._sources.transforms import ImageTransform, Recipe, Transform, Views


@dataclass(frozen=True)
class ViewPlan:
    given: ImageTransform | Recipe
    stage: Stage | None = None
    """Where the native operations of a recipe end."""
    rest: tuple[Any, ...] = ()
    obstacle: str = ""
    """Why batches cannot be made on threads, if so."""

    def native(self) -> _C.ImageTransform:
        given, stage = self.given, self.stage
        if isinstance(given, ImageTransform):
            return given._to_native()
        assert stage is not None
        options = ImageTransform(
            (not self.obstacle and stage.size) or 1,
            mean=stage.mean,
            std=stage.std,
            normalize="host" if stage.form == "floats" else "none",
            channels_last=given.channels_last or stage.form == "pillow",
            exif_orientation=given.exif_orientation,
            reduced_decode=given.reduced_decode,
        )
        return options._to_native([op.build() for op in stage.ops + stage.erasings], stage.channels)

    def is_random(self) -> bool:
        """Whether the native part draws."""
        if isinstance(self.given, ImageTransform):
            return self.given.resize is None
        return self.stage is not None and self.stage.is_random()

    def finish(self, tensor: torch.Tensor) -> Any:
        """Runs the rest on one image."""
        image: Any = tensor
        if self.stage is not None and self.stage.form == "pillow":
            from PIL import Image

            image = Image.fromarray(tensor.permute(1, 2, 0).squeeze(2).numpy())
        elif self.stage is not None and self.stage.is_wrapped:
            from torchvision import tv_tensors

            image = tv_tensors.Image(tensor)
        for transform in self.rest:
            image = transform(image)
        return image


def plan_views(transform: Transform | None) -> list[ViewPlan]:
    if transform is None:
        return []
    plans = list(map(_plan, transform.transforms if isinstance(transform, Views) else [transform]))
    if len({each.given.exif_orientation for each in plans}) > 1:
        raise ValueError("all views come from one decode, so they need the same exif_orientation")
    if any(each.obstacle for each in plans) and any(each.given.channels_last for each in plans):
        why = next(each.obstacle for each in plans if each.obstacle)
        raise ValueError(
            f"channels_last needs a native transform, but {why}. Convert the batch instead."
        )
    return plans


def _plan(given: Any) -> ViewPlan:
    if isinstance(given, ImageTransform):
        return ViewPlan(given)
    recipe = given if isinstance(given, Recipe) else Recipe(given)
    if isinstance(recipe.transform, Views | ImageTransform | Recipe):
        raise TypeError(
            f"a {type(recipe.transform).__name__} cannot be inside a {type(given).__name__}. Write "
            "Views(Recipe(a), Recipe(b)), and give an ImageTransform its own options."
        )
    if not callable(recipe.transform) or isinstance(recipe.transform, type):
        raise TypeError(
            "transform must be a torchvision transform or a dlrt.data.ImageTransform, not "
            f"{given!r}. Put several operations in a Compose, and several views in Views(a, b)."
        )
    stage, steps = Stage(), flattened(recipe.transform)
    if kind := next((step for step in steps if isinstance(step, type)), None):
        raise TypeError(f"{kind.__name__} in the transform is a class. Write {kind.__name__}().")
    if any(map(_mixes, steps)):
        raise ValueError("MixUp and CutMix work on batches. Pass them as dlrt.DataLoader(mix=...).")
    for index, step in enumerate(steps):
        try:
            stage = translate(step, stage)
        except NotNative as why:
            name = f"{getattr(step, '__qualname__', type(step).__qualname__)} {why}".strip()
            obstacle = f"{name} is not native, so that and what follows it run in Python"
            return ViewPlan(recipe, stage, tuple(steps[index:]), obstacle)
    plan = ViewPlan(recipe, stage)
    if stage.form == "pillow":
        return replace(plan, obstacle="the transform does not end in a tensor")
    if stage.size is None:
        return replace(plan, obstacle="the transform does not give every image the same size")
    return plan


def _mixes(transform: Any) -> bool:
    inner = getattr(transform, "transforms", ()) if kind_of(transform) else ()
    return kind_of(transform) in ("MixUp", "CutMix") or any(map(_mixes, inner))
