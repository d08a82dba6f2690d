"""The seed of a loader that was given none."""

import collections
import warnings
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from dlrt import _C
from dlrt._loader.parts import own_generators
from dlrt._loader.sharding import Share
from dlrt._state import generators, tree
from dlrt._world import ask_ranks, can_ask_ranks


@dataclass(frozen=True)
class _Taken:
    seed: int
    generators: set[int]
    states: Any
    """Of the dataset's own generators, and of torch's afterwards."""


_last: _Taken | None = None
_meetings: collections.Counter[str] = collections.Counter()


def _local_seed(dataset: Any, is_in_order: bool, generator: torch.Generator | None) -> int:
    """Two datasets that the user has seeded alike, and that are read in order, draw alike."""
    global _last
    if generator is not None:
        return (
            _C.take_seed(generator) if generator.device.type == "cpu" else generator.initial_seed()
        )
    own = [part.value for part in own_generators(dataset, None)] if is_in_order else []
    if not own:
        return _C.take_seed(None)

    def states() -> Any:
        return tree.encode(list(map(generators.get_state, [*own, torch.default_generator])), "seed")

    ids = set(map(id, own))
    is_twin = _last and not _last.generators & ids and not _C.differences(_last.states, states())
    seed = _last.seed if _last and is_twin else _C.take_seed(None)
    _last = _Taken(seed, ids, states())
    return seed


def default_seed(
    dataset: Any, is_in_order: bool, generator: torch.Generator | None, share: Share
) -> int:
    """Ranks that must have one order get rank 0's seed; or if they cannot be asked, a fixed one."""
    seed = _local_seed(dataset, is_in_order, generator)
    if not share.has_common_order:
        return seed
    fixed = 0 if generator is None else generator.initial_seed()
    if not share.is_on_every_rank or not can_ask_ranks():
        return fixed
    # One rank may have made other loaders besides.
    is_sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    kind = (
        f"DataLoader/{type(dataset).__name__}/{len(dataset) if is_sized and share.size > 1 else ''}"
    )
    _meetings[kind] += 1
    agreed = ask_ranks(f"{kind}/{_meetings[kind]}", str(seed), lambda seeds: seeds[0])
    if agreed is None:
        warnings.warn(
            "not every rank created this loader in time to agree on a seed, so it uses the seed "
            f"{fixed}. Pass seed=, or pass world_size=1 if only one rank uses this loader.",
            stacklevel=3,
        )
    return fixed if agreed is None else int(agreed)
