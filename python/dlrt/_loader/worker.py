"""What runs in a worker process."""

import contextlib
import dataclasses
import gc
import multiprocessing
import pickle
import random
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.data._utils import collate, worker

from dlrt import _C
from dlrt._loader import serialization
from dlrt._loader.protocols import WorkerConfig
from dlrt._loader.readers import IndexReader
from dlrt._loader.stream_reader import StreamReader

_MAX_TRACEBACK = 30_000  # Characters; it must fit the shared memory that a worker starts with.


def shield_worker(worker_id: int = 0) -> None:
    """A `worker_init_fn` that keeps the workers of torch's DataLoader alive during a final save.

    Without it, a signal to the whole process group kills the workers, and the loader raises before
    the training process can save. The worker still exits when that process does.

    Args:
        worker_id: The worker's number, which torch passes. It is not used.

    Raises:
        RuntimeError: If it is not called in a worker process.
    """
    parent = multiprocessing.parent_process()
    if parent is None or parent.pid is None:
        raise RuntimeError(
            "shield_worker must be called in a DataLoader worker process. Pass "
            "worker_init_fn=dlrt.shield_worker."
        )
    _C.shield_worker(parent.pid, True)


class Start(NamedTuple):
    config: WorkerConfig
    worker_id: int
    num_workers: int
    seed: int
    epoch: int
    salt: int
    parent: int
    alone: Any
    """A lock that all the workers share."""


@dataclasses.dataclass
class Failure:
    """An exception on its way to the trainer. Only its type and its text are sure to pickle."""

    kind: bytes
    text: str

    @classmethod
    def of(cls, error: Exception, worker_id: int) -> "Failure":
        kind = pickle.dumps(RuntimeError)
        with contextlib.suppress(pickle.PicklingError, AttributeError):
            kind = pickle.dumps(type(error))
        lines = traceback.format_exception(error)
        if sys.version_info < (3, 11):
            lines += getattr(error, "__notes__", [])
        head = f"Caught {type(error).__name__} in the loader's worker {worker_id}.\nOriginal "
        return cls(kind, head + "".join(lines)[-_MAX_TRACEBACK:])

    def reraise(self) -> NoReturn:
        try:
            error = pickle.loads(self.kind)(_Text(self.text))
        except Exception:
            error = RuntimeError(self.text)
        raise error


class _Text(str):
    """A KeyError shows its argument's repr, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return self


def reader_for(config: WorkerConfig, alone: Any = None) -> IndexReader | StreamReader:
    is_iterable = isinstance(config.dataset, torch.utils.data.IterableDataset)
    return (
        StreamReader(config, alone or contextlib.nullcontext())
        if is_iterable
        else IndexReader(config)
    )


def _prepare(start: Start) -> IndexReader | StreamReader:
    torch.set_num_threads(1)
    # As in torch: the same base for all workers, and for worker_init_fn's own generators.
    base = _C.Order(1, start.seed, start.epoch, False).key_at(-1) >> 2
    seed = base + (start.config.options.rank + start.salt) * start.num_workers + start.worker_id
    torch.default_generator.manual_seed(seed)
    np.random.seed(_C.derive(seed, 1) % 2**32)
    random.seed(seed)
    worker._worker_info = worker.WorkerInfo(
        id=start.worker_id, num_workers=start.num_workers, seed=seed, dataset=start.config.dataset
    )
    # In a worker, torch's own would make a file in /dev/shm for each tensor.
    collate.default_collate_fn_map[torch.Tensor] = _stack
    if start.config.worker_init_fn is not None:
        start.config.worker_init_fn(start.worker_id)
    return reader_for(start.config, start.alone)


def _stack(batch: Any, **_: object) -> torch.Tensor:
    return torch.stack(batch)


def serve(start: Start, tasks: Connection, memory: Connection) -> None:
    _C.shield_worker(start.parent, False)
    gc.freeze()  # What came with the fork is the parent's to clean up, and is not copied by a scan.
    sender = _C.Sender(memory.fileno())
    reader, is_open = None, True
    with contextlib.suppress(EOFError):
        while is_open and (message := tasks.recv_bytes()):
            try:
                reader = reader or _prepare(start)
                is_open = sender.send(*serialization.pack(reader.read(pickle.loads(message))))
            except Exception as error:
                is_open = sender.send(*serialization.pack(Failure.of(error, start.worker_id)))
    gc.unfreeze()  # Or a spawned worker's libraries would report leaks as it exits.
