"""Other libraries' loaders, as the arguments of a `dlrt.DataLoader` that gives their batches."""

import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any, cast

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from dlrt._loader.plans import nested_samplers
from dlrt._loader.sharding import shards_itself
from dlrt._loader.worker import shield_worker
from dlrt._sources import Source


def is_prepared(loader: object) -> bool:
    """Whether it is Accelerate's wrapper, which poses as the loader that it wraps."""
    return "base_dataloader" in getattr(loader, "__dict__", ())


def _unwrapped(loader: Any) -> Any:
    return loader.base_dataloader if is_prepared(loader) else loader


def dispatches(loader: Any) -> bool:
    """Whether Accelerate reads it on rank 0, and sends the other ranks their batches."""
    return is_prepared(loader) and hasattr(loader, "slice_fn") and loader.state.num_processes > 1


def shield_workers_of(loader: Any) -> None:
    """For torch's loader, before its workers start: they then outlive a signal to the group."""
    loader = _unwrapped(loader)
    if isinstance(loader, DataLoader):
        own = loader.worker_init_fn
        if own is not shield_worker and getattr(own, "func", None) is not _shield_then:
            loader.worker_init_fn = functools.partial(_shield_then, own)


def _shield_then(own: Callable[[int], None] | None, worker_id: int) -> None:
    shield_worker(worker_id)
    if own is not None:
        own(worker_id)


class _Batches(IterableDataset[Any]):
    """Any iterable of batches, as a stream."""

    def __init__(self, batches: Any) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.batches)
        return batches

    def __len__(self) -> int:
        return len(self.batches)

    def set_epoch(self, epoch: int) -> None:
        for each in [self.batches, *nested_samplers(getattr(self.batches, "sampler", None), [])]:
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)


def _as_it_is(batch: Any) -> Any:
    return batch


def _replaying(loader: Any) -> dict[str, Any]:
    shield_workers_of(loader)
    inner = _unwrapped(loader)
    if isinstance(inner, DataLoader):
        # Their generators would carry on from epochs that a resumed job has not read.
        vars(inner)["persistent_workers"] = False
    return dict(
        dataset=_Batches(loader),
        batch_size=None,
        collate_fn=_as_it_is,
        seed=torch.initial_seed(),
        world_size=1,
    )


def _plain_order(batches: Any, length: int) -> dict[str, Any] | None:
    """As many batches in the loader's own order, if they are only of each sample once."""
    order: dict[str, Any] = dict(world_size=1)
    inner = batches
    if type(batches).__name__ == "BatchSamplerShard" and not batches.split_batches:  # Accelerate's.
        order = dict(rank=batches.process_index, world_size=batches.num_processes)
        inner = batches.batch_sampler
    if type(inner) is not BatchSampler:
        return None
    sampler: Any = inner.sampler
    is_library = type(sampler).__module__.partition(".")[0] in ("torch", "accelerate")
    if type(sampler) is DistributedSampler and len(cast(Sized, sampler.dataset)) == length:
        order = dict(rank=sampler.rank, world_size=sampler.num_replicas, seed=sampler.seed)
        order["shuffle"] = sampler.shuffle
    elif is_library and isinstance(sampler, RandomSampler) and len(sampler) == length:
        if sampler.replacement:
            return None
        seed = getattr(sampler, "initial_seed", None)  # Accelerate's has one.
        order |= dict(shuffle=True, seed=seed, generator=sampler.generator)
    elif type(sampler) is not SequentialSampler or len(sampler) != length:
        return None
    whole = length // (inner.batch_size * order["world_size"])
    return order | dict(batch_size=inner.batch_size, drop_last=len(batches) == whole)


def arguments_for(loader: Any) -> dict[str, Any]:
    """The result does no sharding of its own, since `loader` does what is wanted."""
    if is_prepared(loader) and not dispatches(loader):
        if getattr(loader, "rng_types", None):
            from accelerate.utils import synchronize_rng_states

            synchronize_rng_states(loader.rng_types, loader.synchronized_generator)
        device = loader.state.device if hasattr(loader, "slice_fn") else loader.device
        return arguments_for(loader.base_dataloader) | dict(device=device)
    if type(loader).__iter__ is not DataLoader.__iter__:
        return _replaying(loader)
    same = ("dataset", "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn")
    same_too = ("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers")
    arguments = {name: getattr(loader, name) for name in (*same, *same_too)}
    if isinstance(loader.dataset, IterableDataset):
        order = dict(batch_size=loader.batch_size, drop_last=loader.drop_last)
        return arguments | order | dict(seed=torch.initial_seed(), world_size=1)
    has_own_order = isinstance(loader.dataset, Source) and loader.dataset._has_own_order()
    if has_own_order and (plain := _plain_order(loader.batch_sampler, len(loader.dataset))):
        return arguments | plain
    if loader.batch_sampler is None:
        arguments |= dict(sampler=loader.sampler, batch_size=None)
    else:
        arguments["batch_sampler"] = loader.batch_sampler
    samplers = nested_samplers(arguments.get("batch_sampler", loader.sampler), [])
    # Ranks that divide one order among them get one seed.
    return arguments | dict(world_size=None if any(map(shards_itself, samplers)) else 1)
