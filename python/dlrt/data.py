"""Sources that a `dlrt.DataLoader` reads on C++ threads."""

from dlrt._sources import Tensors, Tokens
from dlrt._sources.images import ImageFolder, ImageShards, ImageTransform

__all__ = ["ImageFolder", "ImageShards", "ImageTransform", "Tensors", "Tokens"]
