"""What the loader's parts pass to each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from dlrt import _C

T = TypeVar("T")


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker needs."""

    dataset: Any
    batched: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    options: _C.LoaderOptions


class Step(NamedTuple):
    position: int
    """Where its global batch ends."""
    samples: int
    mark: Any
    """What the plan must remember from then on."""
    batch: Any
    has_batch: bool = True


class Pool(Protocol):
    """Workers, each of which does its tasks in order."""

    num_workers: int
    depth: int
    """How many tasks each worker should be given ahead."""

    def submit(self, worker_id: int, task: Any) -> None: ...
    def get(self, worker_id: int) -> Any: ...
    def discard(self) -> None:
        """Forgets the tasks whose results have not been taken."""

    def close(self) -> None: ...


def share(group: Sequence[T], options: _C.LoaderOptions) -> tuple[int, list[T]] | None:
    """Where this rank's part of a global batch begins, and that part. Padding repeats the batch."""
    if (found := options.slice_at(0, len(group))) is None:
        return None
    begin, count, _ = found
    return begin, [group[i % len(group)] for i in range(begin, begin + count)]
