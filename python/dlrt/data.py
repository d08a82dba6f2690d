"""Sources that a `dlrt.DataLoader` reads on C++ threads."""

from dlrt._sources import Tensors, Tokens
from dlrt._sources.images import ImageFolder, ImageShards
from dlrt._sources.transforms import ImageTransform, Recipe, Views

__all__ = ["ImageFolder", "ImageShards", "ImageTransform", "Recipe", "Tensors", "Tokens", "Views"]
