"""Gives C++'s `Iteration` the batches that a plan and its workers make."""

import collections
from collections.abc import Iterator
from typing import Any

import torch

from dlrt import _C
from dlrt._loader import serialization
from dlrt._loader.plans import OwnOrder, SamplerOrder
from dlrt._loader.pools import Inline, Threads
from dlrt._loader.processes import Processes
from dlrt._loader.protocols import Pool, Step, WorkerConfig
from dlrt._loader.readers import NativeReader
from dlrt._loader.streams import Streams
from dlrt._loader.worker import reader_for

Plan = OwnOrder | SamplerOrder | Streams


class _Tensors:
    """Takes the tensors out of a batch for their way to the device, and puts them back."""

    def __init__(
        self, config: WorkerConfig, source: _C.Source | None, transfer: _C.BatchTransfer
    ) -> None:
        self._device, self._source, self._transfer = config.options.device, source, transfer
        self._method = "pin_memory" if self._device.type == "cpu" else "to"

    def _moves(self) -> bool:
        return self._method == "to" or self._transfer.pins()

    def of(self, batch: Any) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []

        def collect(tensor: torch.Tensor) -> torch.Tensor:
            tensors.append(tensor)
            return tensor  # A mapping's copy may share its content, so this walk must change none.

        if self._moves():
            serialization.rebuild(batch, collect, self._method, lambda item: item)
        return tensors

    def _move(self, item: Any) -> Any:
        return item.to(self._device) if self._method == "to" else item.pin_memory()

    def put_back(self, batch: Any, moved: list[torch.Tensor]) -> Any:
        if self._moves():
            arrived = iter(moved)
            batch = serialization.rebuild(batch, lambda _: next(arrived), self._method, self._move)
        return batch if self._source is None else self._source.finish(batch)


class _Reader:
    """The `BatchReader` of one iteration."""

    def __init__(self, pipeline: "Pipeline", plan: Plan, tensors: _Tensors) -> None:
        self._pipeline, self._plan, self._tensors = pipeline, plan, tensors
        self._steps: Iterator[Step] = iter(())
        self._undelivered: collections.deque[Step] = collections.deque()
        self._failures: list[Exception] = []
        self.pool: Pool | None = None
        self.delivered: list[Any] = []

    def seek(self, cursor: _C.Cursor) -> None:
        self._undelivered.clear()
        self._failures.clear()
        self.pool = self._pipeline.idle_pool(cursor)
        self._steps = self._plan.steps(cursor, self.pool)

    def read(self, is_ahead: bool) -> tuple[int, int, list[torch.Tensor], bool] | None:
        try:
            if self._failures:
                raise self._failures.pop()
            if (step := next(self._steps, None)) is None:
                return None
            tensors = self._tensors.of(step.batch)
        except BaseException as error:
            if is_ahead and isinstance(error, Exception):
                self._failures.append(error)  # It comes with its own batch.
                return None
            self._pipeline.close(self.pool)  # Its workers may be dead, or stuck.
            raise
        self._undelivered.append(step)
        return step.position, step.samples, tensors, step.has_batch

    def deliver(self, moved: list[torch.Tensor]) -> None:
        step = self._undelivered.popleft()
        if step.has_batch:
            self.delivered.append(self._tensors.put_back(step.batch, moved))
        self._plan.commit(step)


class Pipeline:
    def __init__(
        self,
        config: WorkerConfig,
        plan: Plan,
        source: _C.Source | None,
        context: Any,
        timeout: float,
        persistent: bool,
    ) -> None:
        self._config, self._plan, self._source = config, plan, source
        self._context, self._timeout = context, timeout
        self._keeps_pool = persistent or config.options.num_workers == 0
        self._transfer = _C.BatchTransfer(config.options)
        self._tensors = _Tensors(config, source, self._transfer)
        self._pool: Pool | None = None
        self._peeks = 0
        self._key = 0
        self.progress = plan.progress()
        self.length = plan.length

    def size(self) -> int:
        in_lockstep = self.progress.upcoming().in_lockstep
        return self._config.options.batch_count(self.length(), in_lockstep)

    def iterate(self) -> Iterator[Any]:
        if isinstance(self._plan, OwnOrder):
            self.progress.set_length(len(self._plan.dataset))
        return self._batches(self.progress.start())

    def peek(self) -> Any:
        self._transfer.connect()
        cursor = self.progress.upcoming()
        if isinstance(self._plan, Streams):
            # A look would use up an iterable, unless it is another process that looks.
            with self._plan.forking(cursor):
                pool = self._processes(cursor)
        else:
            # The plan has one sampler, so a running iteration must find its place again.
            self._peeks += 1
            pool = self._inline()
        try:
            step = self._plan.first_step(cursor, pool)
            if step is None:
                pool.discard()
                cursor = cursor.moved_to(cursor.epoch + 1, 0)
                step = self._plan.first_step(cursor, pool)
        finally:
            pool.close()
        if step is None:
            raise RuntimeError("the loader has no batch")
        self._key = self._config.options.upcoming_key(cursor, step.position)
        return self._tensors.put_back(step.batch, self._transfer.move(self._tensors.of(step.batch)))

    def batch_key(self) -> int:
        """As `DataLoader::batch_key` in C++."""
        return self._key

    def _batches(self, token: int) -> Iterator[Any]:
        reader = _Reader(self, self._plan, self._tensors)
        iteration = _C.Iteration(self.progress, self._transfer)
        try:
            while iteration.next(token, reader):
                peeks, self._key = self._peeks, iteration.key()
                yield reader.delivered.pop()
                if self._peeks != peeks:
                    iteration.interrupt()
        finally:
            if not self._keeps_pool:
                self.close(reader.pool)

    def close(self, pool: Pool | None) -> None:
        if pool is self._pool:
            self._pool = None
        if pool is not None:
            pool.close()

    def idle_pool(self, cursor: _C.Cursor) -> Pool:
        pool, self._pool = self._pool, None
        options = self._config.options
        if pool is not None and self._keeps_pool:
            pool.discard()
        else:
            self.close(pool)
            if options.num_workers == 0:
                pool = self._inline()
            elif self._source is not None:
                reader = NativeReader(self._config, self._source, self._transfer)
                pool = Threads(reader.read, options.num_workers, options.prefetch_factor)
            else:
                pool = self._processes(cursor)
        self._pool = pool
        return pool

    def _inline(self) -> Pool:
        if self._source is None:
            return Inline(reader_for(self._config).read)
        return Inline(NativeReader(self._config, self._source, self._transfer).read)

    def _processes(self, cursor: _C.Cursor) -> Pool:
        return Processes(self._config, self._context, self._transfer, cursor, self._timeout)
