"""Whether a loader shards its data, and over which ranks."""

import warnings
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from dlrt._loader.plans import nested_samplers
from dlrt._world import rank_and_size


def place(
    dataset: Any, sampler: Any, rank: int | None, size: int | None, has_global_batch: bool
) -> tuple[int, int]:
    """The rank and the number of ranks: as given, or else the default process group's."""
    group_rank, group_size = rank_and_size()
    samplers = nested_samplers(sampler, [])
    if size is None and not has_global_batch and group_size > 1:
        if any(map(_shards_itself, samplers)):
            size = 1
        elif isinstance(dataset, IterableDataset):
            # Sharding one that has split itself would drop most of the data in silence.
            size = 1
            warnings.warn(
                "dlrt cannot tell whether an IterableDataset splits itself among the ranks, and "
                "leaves it whole, as torch does. If it does, pass world_size=1. If every rank has "
                f"the same stream, pass world_size={group_size} to have it sharded.",
                stacklevel=3,
            )
    size = group_size if size is None else size
    is_distributed = any(isinstance(s, DistributedSampler) and _shards_itself(s) for s in samplers)
    if is_distributed and size != 1:
        raise ValueError(
            "a DistributedSampler and world_size would each shard the data: use one. "
            "global_batch_size implies world_size."
        )
    return (group_rank if size == group_size else 0) if rank is None else rank, size


def _shards_itself(sampler: object) -> bool:
    counts = (getattr(sampler, name, 1) for name in ("num_replicas", "world_size", "num_processes"))
    return any(isinstance(count, int) and count > 1 for count in counts)
