"""What dlrt needs to know of, and do to, a model that DDP or FSDP has spread over ranks."""

import functools
import math
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dlrt import _C
from dlrt._state import shards
from dlrt._state.model import named_parameters
from dlrt._world import rank_and_size

_summed_exactly: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""Models whose gradients a MixedPrecision with a loader adds, with no help from DDP."""


def take_over_sums(model: nn.Module) -> None:
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise ValueError(
            "SyncBatchNorm normalizes over whichever micro-batches the ranks run at one time, so "
            "its results depend on their number. With loader=, use BatchNorm or GroupNorm."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError(
            "a lazy layer would take its weights from whichever micro-batch a rank runs first. "
            "With loader=, run one forward pass before you create the optimizer."
        )
    if any(
        getattr(module, "max_norm", None) is not None
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    ):
        raise ValueError(
            "max_norm changes the rows that a rank happens to look up, so the ranks' weights would "
            "differ. With loader=, call renorm_ on the whole embedding after each update instead."
        )
    if any(wrapper.static_graph for wrapper in _wrappers(model)):
        raise ValueError("with loader=, DDP adds no gradients, so turn its static_graph off")
    _summed_exactly.update(model.modules())


def _wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def _is_sharded(model: nn.Module) -> bool:
    return any(shards.is_sharded(parameter) for _, parameter in named_parameters(model))


def offloaded_from(model: nn.Module) -> torch.device | None:
    """The device that computes, if FSDP keeps the model's shards on the CPU."""
    sharded: list[Any] = [p for _, p in named_parameters(model) if shards.is_sharded(p)]
    kind = next((p.device_mesh.device_type for p in sharded if p.is_cpu), "cpu")
    return None if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())


def parallelism(model: nn.Module) -> _C.Parallelism:
    """For MixedPrecision. A model that shows no wrapper is taken to be inside one."""
    wrappers = _wrappers(model)
    group = wrappers[0].process_group if wrappers else None
    size = group.size() if group is not None else rank_and_size()[1]

    sharded: list[Any] = [p for _, p in named_parameters(model) if shards.is_sharded(p)]
    mesh_device = sharded[0].device_mesh.device_type if sharded else None

    def add_up(tensor: torch.Tensor) -> None:
        # FSDP may offload its shards to the CPU, where NCCL cannot reach them.
        sent = tensor.to(mesh_device) if mesh_device and tensor.is_cpu else tensor
        dist.all_reduce(sent, group=group)
        if sent is not tensor:
            tensor.copy_(sent)

    def set_sync(syncs: bool, window_is_empty: bool) -> None:
        for wrapper in wrappers:
            wrapper.require_backward_grad_sync = syncs
            wrapper.require_forward_param_sync = window_is_empty  # As in a run with no restart.

    def synced() -> bool:
        return all(wrapper.require_forward_param_sync for wrapper in wrappers)

    name = (group or dist.group.WORLD).group_name if size > 1 else None  # type: ignore[union-attr]
    if sharded:
        gradients = functools.partial(_local_gradients, size)
        return _C.Parallelism(
            size, add_up, None, None, gradients, _box, offloaded_from(model), name
        )
    if wrappers:
        return _C.Parallelism(size, add_up, set_sync, synced, None, None, None, name)
    return _C.Parallelism(size, add_up, None, None, None, None, None, name)


def _box(parameter: torch.Tensor) -> tuple[list[int], list[int]] | None:
    if not shards.is_sharded(parameter):
        return None
    _, local, _, offset, *_ = shards.outline(parameter)
    return offset, list(local.shape)


def _local_gradients(size: int, parameters: list[Any]) -> list[tuple[torch.Tensor | None, int]]:
    found: list[tuple[torch.Tensor | None, int]] = []
    for parameter in parameters:
        if not shards.is_sharded(parameter.grad):
            found.append((parameter.grad, size))
            continue
        if parameter.grad.placements != parameter.placements:  # A partial sum, in tensor parallel.
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        cuts = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
        pieces = math.prod(count for placement, count in cuts if not placement.is_replicate())
        found.append((parameter.grad.to_local(), size // pieces))
    return found


def settle_buckets(models: Iterable[nn.Module]) -> None:
    """Makes DDP sum in the same order after a restart. cpp/src/c10d/buckets.h says why."""
    models = list(models)
    if any(model in _summed_exactly for model in models):
        return
    if rank_and_size()[1] < 3 or not models:  # The sum of two is the same in either order.
        return
    wrappers = [wrapper for model in models for wrapper in _wrappers(model)]
    advice = ""
    if not wrappers and not any(map(_is_sharded, models)):
        advice = "If the model is under DistributedDataParallel, put that wrapper in the state."
    for wrapper in wrappers:
        if wrapper.static_graph:
            advice = "Turn static_graph off."
        elif hasattr(wrapper, "reducer") and not _C.settle_buckets(wrapper.reducer):
            advice = "Pass find_unused_parameters=True to DistributedDataParallel."
    if advice and dist.get_rank() == 0:
        warnings.warn(
            "dlrt cannot control the order in which DDP sums gradients, so on three ranks or more "
            f"a resumed run may differ in its last bits. {advice}",
            stacklevel=3,
        )
