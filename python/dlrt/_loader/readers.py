"""Making one batch of a dataset that has indices."""

import contextlib
import numbers
import reprlib
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset, default_collate

from dlrt import _C
from dlrt._loader.parts import own_generators
from dlrt._loader.protocols import WorkerConfig
from dlrt._loader.seeding import KeyedParts, Seeder
from dlrt._sources import Source, as_source, batch_reader

_MOST_SEEDED_AT_ONCE = 8
COLLATE_KEY = 3
"""Derived from a batch's first key for `collate_fn`."""


class Task(NamedTuple):
    seed: int
    epoch: int
    salt: int
    begin: int
    """The position of the first sample."""
    indices: Any

    def order(self) -> _C.Order:
        return _C.Order(1, self.seed, self.epoch, False, self.salt)


def beneath_subsets(dataset: Any, indices: Any) -> tuple[Any, Any]:
    """A Subset's `__getitems__` would hide each sample from its own seed, and a native source."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, indices


def native_source(config: WorkerConfig) -> _C.Source | None:
    """The C++ source that gives what the config's dataset and collate_fn would, if there is one."""
    dataset, _ = beneath_subsets(config.dataset, [])
    if not config.batched or config.collate_fn is not default_collate:
        return None
    dataset = as_source(dataset)
    return dataset._native if isinstance(dataset, Source) and dataset._reads_natively() else None


def collate(config: WorkerConfig, samples: Any) -> Any:
    if not config.batched:
        return config.collate_fn(samples[0])
    if config.collate_fn is default_collate and type(samples) is list:
        return _C.collate(samples, default_collate)
    return config.collate_fn(samples)


def locate(error: BaseException, place: str) -> None:
    """Says where in the dataset an error arose. Python shows the note from 3.11 on."""
    with contextlib.suppress(AttributeError):
        vars(error)["__notes__"] = [*getattr(error, "__notes__", []), f"dlrt was reading {place}."]


class IndexReader:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._own = own_generators(config.dataset, config.collate_fn)
        self._seeder = Seeder(self._own)
        self._parts: KeyedParts | None = None
        whole, _ = beneath_subsets(config.dataset, [])
        if (
            type(whole) is ConcatDataset
            and config.batched
            and len(self._own) > _MOST_SEEDED_AT_ONCE
        ):
            self._parts = KeyedParts(whole)
            self._seeder = Seeder(own_generators(None, config.collate_fn), self._parts.note_key)
        self._is_first = self._parts is None

    def read(self, task: Task) -> Any:
        batch = self._read(task)
        if self._is_first:
            self._is_first = False
            # A dataset may make its generator when it is first read.
            own = own_generators(self._config.dataset, self._config.collate_fn)
            if len(own) > len(self._own):
                self._seeder = Seeder(own)
                return self._read(task)
        return batch

    def _read(self, task: Task) -> Any:
        order, samples = task.order(), list[Any]()
        dataset, indices = self._config.dataset, task.indices
        if self._config.batched:
            dataset, indices = beneath_subsets(dataset, indices)
        read_many = self._config.batched and batch_reader(dataset)
        if self._config.batched and isinstance(dataset, Source):
            dataset._gather([int(each) for each in indices if isinstance(each, numbers.Integral)])
        try:
            with self._seeder:
                if read_many:
                    self._seeder.seed(order.key_at(task.begin))
                    samples = read_many(indices)
                else:
                    self._seeder.fetch(self._parts or dataset, indices, order, task.begin, samples)
                self._seeder.seed(_C.derive(order.key_at(task.begin), COLLATE_KEY))
                return collate(self._config, samples)
        except Exception as error:
            if not read_many and len(samples) < len(indices):
                locate(error, f"dataset[{task.indices[len(samples)]!r}]")
            else:
                locate(error, f"the batch of indices {reprlib.repr(task.indices)}")
            raise


class NativeReader:
    """Thread safe."""

    def __init__(self, config: WorkerConfig, source: _C.Source, transfer: _C.BatchTransfer) -> None:
        self._dataset, self._source, self._transfer = config.dataset, source, transfer

    def read(self, task: Task) -> Any:
        indices = [int(index) for index in beneath_subsets(self._dataset, task.indices)[1]]
        return self._transfer.read(self._source, indices, task.order(), task.begin)
