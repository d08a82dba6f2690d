"""DTensors, as the boxes of whole tensors that C++ stores. See cpp/src/checkpoint/shard.h."""

import sys
from dataclasses import dataclass
from typing import Any

import torch

TAG = "dlrt.shard"


@dataclass(frozen=True)
class _Cut:
    """One way of cutting a tensor of one shape, and this rank's part in it."""

    mesh: Any
    placements: Any
    shape: torch.Size
    stride: tuple[int, ...]
    fields: tuple[Any, ...]


_numbers: dict[object, int] = {}
_cuts: list[_Cut] = []


def is_sharded(value: object) -> bool:
    # If nothing has imported that module, which takes a second, there is no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    result: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return result


def encode(tensor: Any) -> tuple[Any, ...]:
    """Raises `ValueError` if this rank's part is not a box."""
    key = id(tensor.device_mesh), tensor.placements, tensor.shape, tensor.stride()
    if key not in _numbers:
        _cuts.append(_measure(tensor))
        _numbers[key] = len(_cuts) - 1
    return (TAG, tensor._local_tensor, *_cuts[_numbers[key]].fields, _numbers[key])


def _measure(tensor: Any) -> _Cut:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise ValueError("it is a partial sum. Redistribute it to Shard or Replicate first.")
    if mesh.get_coordinate() is None:
        raise ValueError("its mesh leaves this rank out. Use one of all the ranks.")
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    if tuple(shape) != tensor._local_tensor.shape:
        raise ValueError("its shard has not the shape that its placements give. Redistribute it.")
    replica, replicas = 0, 1
    for placement, place, size in zip(placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if placement.is_replicate():
            replica, replicas = replica * size + place, replicas * size
    fields = list(tensor.shape), list(map(int, offset)), replica, replicas
    return _Cut(mesh, placements, tensor.shape, tensor.stride(), fields)


def decode(shard: torch.Tensor, *fields: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    cut = _cuts[fields[-1]]
    return DTensor.from_local(
        shard.detach(), cut.mesh, cut.placements, shape=cut.shape, stride=cut.stride
    )


def replicated_beside(value: torch.Tensor, other: Any) -> torch.Tensor:
    """`value`, which every rank has whole, in a form that can be computed with `other`."""
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(value, other.device_mesh, [Replicate()] * other.device_mesh.ndim)
