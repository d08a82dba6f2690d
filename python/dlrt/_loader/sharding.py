"""Whether a loader shards its data, and over which ranks."""

import json
import warnings
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler, IterableDataset

from dlrt._loader.plans import nested_samplers
from dlrt._world import ask_ranks, can_ask_ranks, rank_and_size


class Share(NamedTuple):
    rank: int
    size: int
    """Of the ranks among which the loader itself divides each batch."""
    job_rank: int
    """Gives draws of its own to a rank that has data of its own."""
    has_common_order: bool
    """Whether the ranks must have one seed, to divide one order among them."""
    is_on_every_rank: bool


def place(
    dataset: Any, sampler: Any, rank: int | None, size: int | None, has_global_batch: bool
) -> Share:
    """The rank and the number of ranks are as given, or else the default process group's."""
    group_rank, group_size = rank_and_size()
    samplers = nested_samplers(sampler, [])
    # Sharding what has split itself would drop most of the data in silence.
    may_split = isinstance(dataset, IterableDataset) or any(map(shards_itself, samplers))
    is_on_every_rank = size != 1
    if size is None:
        size = 1 if may_split and not has_global_batch else group_size
    is_distributed = any(isinstance(s, DistributedSampler) and shards_itself(s) for s in samplers)
    if is_distributed and size != 1:
        raise ValueError(
            "a DistributedSampler and world_size would each shard the data, so use only one of "
            "them. Passing global_batch_size also turns on sharding by world_size."
        )
    job_rank = group_rank if rank is None else 0
    if (sharding := next(filter(shards_itself, samplers), None)) is not None:
        # Ranks that the sampler gives the same samples, as under tensor parallelism, draw alike.
        job_rank = own if isinstance(own := getattr(sharding, "rank", None), int) else job_rank
    is_alike = rank is not None and group_size > 1
    if rank is None:
        rank = group_rank if size == group_size else 0
    has_common_order = (
        size > 1 or is_alike or (may_split and (group_size > 1 or sharding is not None))
    )
    return Share(rank, size, job_rank, has_common_order, is_on_every_rank)


class Opener(NamedTuple):
    """How a stream begins, in digests."""

    sample: list[Any]
    """Of its first sample, which has the same draws on every rank."""
    columns: list[list[Any]]
    """Of each part of its first batch."""


def _find_twins(texts: list[str]) -> str:
    seen: dict[str, int] = {}
    for rank, opener in enumerate(map(json.loads, texts)):
        for column in enumerate(opener[1]) if opener else ():
            if (earlier := seen.setdefault(repr((opener[0], column)), rank)) != rank:
                return f"{earlier} and {rank}"
    return ""


def check_split(dataset: Any, opener: Opener | None) -> None:
    """Refuses a stream that does not divide itself among the ranks."""
    if not can_ask_ranks():
        return
    twins = ask_ranks(f"stream/{type(dataset).__name__}", json.dumps(opener), _find_twins)
    if twins is None:
        warnings.warn(
            "not every rank began to read this stream in time, so dlrt could not check that it "
            "gives each rank different samples. If it does, or if only one rank reads it, pass "
            "world_size=1.",
            stacklevel=2,
        )
    elif twins:
        raise ValueError(
            f"this IterableDataset gives ranks {twins} the same samples. Split it by rank in the "
            f"dataset, or pass world_size={rank_and_size()[1]} so that each rank reads all of it "
            "and keeps only its own share. If the ranks are meant to get the same samples, pass "
            "world_size=1."
        )


def shards_itself(sampler: object) -> bool:
    counts = (getattr(sampler, name, 1) for name in ("num_replicas", "world_size", "num_processes"))
    return any(isinstance(count, int) and count > 1 for count in counts)
