"""DTensors, as the boxes of whole tensors that C++ stores. See checkpoint/format/shard.h."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

TAG = "dlrt.shard"
OPAQUE_TAG = "opaque_shard"
"""A shard of which it is not known how its inner tensors lie in the whole, as a quantized one."""
PRIVATE_TAG = "dlrt.private"


@dataclass(frozen=True)
class _Cut:
    """One way of cutting a tensor of one shape, and this rank's part in it."""

    mesh: Any
    placements: Any
    shape: torch.Size
    stride: tuple[int, ...]
    fields: tuple[Any, ...]
    local_shape: list[int]


_numbers: dict[object, int] = {}
_cuts: list[_Cut] = []


def is_sharded(value: object) -> bool:
    # If nothing has imported that module, which takes a second, there is no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    result: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return result


def _number_of(tensor: Any) -> int:
    key = id(tensor.device_mesh), tensor.placements, tensor.shape, tensor.stride()
    if key not in _numbers:
        _cuts.append(_measure(tensor))
        _numbers[key] = len(_cuts) - 1
    return _numbers[key]


def encode(tensor: Any, encode_local: Callable[[torch.Tensor], Any]) -> tuple[Any, ...]:
    """Raises `ValueError` if this rank's part is not a box."""
    number, own = _number_of(tensor), tensor._local_tensor
    cut = _cuts[number]
    if type(own) is torch.Tensor or isinstance(encoded := encode_local(own), torch.Tensor):
        return outline(tensor)
    if encoded[0] != "subclass":
        raise ValueError("its shard is sparse or quantized. Make it dense in state_dict().")
    _, name, inner, context, _, _ = encoded
    if all(isinstance(each, torch.Tensor) and each.shape == own.shape for each in inner.values()):
        boxes = {key: (TAG, each, *cut.fields, number) for key, each in inner.items()}
        return ("subclass", name, boxes, context, list(cut.shape), list(cut.stride))
    places = cut.fields[1], list(own.shape)
    return (
        OPAQUE_TAG,
        (PRIVATE_TAG, encoded),
        list(cut.shape),
        *((PRIVATE_TAG, p) for p in places),
    )


def outline(tensor: Any) -> tuple[Any, ...]:
    number = _number_of(tensor)
    return (TAG, tensor._local_tensor, *_cuts[number].fields, number)


def _measure(tensor: Any) -> _Cut:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise ValueError("it is a partial sum. Redistribute it to Shard or Replicate first.")
    if mesh.get_coordinate() is None:
        raise ValueError(
            "its device mesh does not include this rank. Use a mesh that includes all ranks."
        )
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    if tuple(shape) != tensor._local_tensor.shape:
        raise ValueError("its local shard's shape does not match its placements. Redistribute it.")
    replica, replicas = 0, 1
    for placement, place, size in zip(placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if placement.is_replicate():
            replica, replicas = replica * size + place, replicas * size
    fields = list(tensor.shape), list(map(int, offset)), replica, replicas
    return _Cut(mesh, placements, tensor.shape, tensor.stride(), fields, list(shape))


def _from_local(shard: torch.Tensor, mesh: Any, placements: Any, **form: Any) -> torch.Tensor:
    """torch's `from_local`, except that an offloaded shard is not moved to the mesh's device."""
    from torch.distributed.tensor import DTensor

    if shard.device.type == mesh.device_type:
        return DTensor.from_local(shard, mesh, placements, **form)
    outline = torch.empty_strided(shard.shape, shard.stride(), dtype=shard.dtype, device="meta")
    spec = DTensor.from_local(outline, mesh, placements, **form)._spec
    return DTensor(shard, spec, requires_grad=False)


def _distributed(shard: torch.Tensor, cut: _Cut) -> torch.Tensor:
    return _from_local(shard, cut.mesh, cut.placements, shape=cut.shape, stride=cut.stride)


def decode(shard: torch.Tensor, *fields: Any) -> torch.Tensor:
    return _distributed(shard.detach(), _cuts[fields[-1]])


def around(inner: dict[str, Any], wrap: Callable[[dict[str, Any]], Any]) -> Any:
    """A wrapper of tensors; or if they are DTensors, a DTensor of a wrapper of their shards."""
    sharded = next(filter(is_sharded, inner.values()), None)
    if sharded is None:
        return wrap(inner)
    wrapper = wrap({name: local(each) for name, each in inner.items()})
    return _distributed(wrapper, _cuts[_number_of(sharded)])


def form_beside(inner: dict[str, Any], own: dict[str, Any], size: Any, stride: Any) -> Any:
    """The size and the stride of that wrapper."""
    shard = next((own[name] for name, each in inner.items() if is_sharded(each)), None)
    return (torch.Size(size), tuple(stride)) if shard is None else (shard.shape, shard.stride())


def _cut_like(shape: list[int], *places: Any) -> _Cut | None:
    offset, local_shape = (each[1] if type(each) is tuple else each for each in places)
    alike = (c for c in reversed(_cuts) if c.fields[:2] == (shape, offset))
    return next((cut for cut in alike if cut.local_shape == local_shape), None)


def has_cut(shape: list[int], *places: Any) -> bool:
    """Whether this rank has a DTensor that is cut as an opaque shard was."""
    return _cut_like(shape, *places) is not None


def decode_opaque(shard: Any, shape: list[int], *places: Any) -> Any:
    cut = _cut_like(shape, *places)
    return shard if cut is None or not isinstance(shard, torch.Tensor) else _distributed(shard, cut)


def replicated_beside(value: torch.Tensor, other: Any) -> torch.Tensor:
    """`value`, which every rank has whole, in a form that can be computed with `other`."""
    from torch.distributed.tensor import Replicate

    return _from_local(
        value.to(other.device), other.device_mesh, [Replicate()] * other.device_mesh.ndim
    )
