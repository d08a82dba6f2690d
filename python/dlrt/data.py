"""Sources that a `dlrt.DataLoader` reads on C++ threads, from a disk or from S3."""

from dlrt._sources import Tensors, Tokens
from dlrt._sources.images import ImageFolder, ImageShards
from dlrt._sources.mixture import Mixture
from dlrt._sources.shards import Shards
from dlrt._sources.transforms import ImageTransform, Recipe, Views

__all__ = [
    "ImageFolder",
    "ImageShards",
    "ImageTransform",
    "Mixture",
    "Recipe",
    "Shards",
    "Tensors",
    "Tokens",
    "Views",
]
