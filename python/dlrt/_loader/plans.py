"""Which indices make each batch: by dlrt's own order, or by a user's sampler."""

import collections
import contextlib
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple, cast

from torch.utils.data import Sampler

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._loader.memory import Memory
from dlrt._loader.protocols import Pool, Step, WorkerConfig, share
from dlrt._loader.readers import Task
from dlrt._loader.seeding import Seeder
from dlrt._sources.mixture import Mixture, PlannedIndex
from dlrt._state import generators, tree
from dlrt._state.adapter import Adapter, GeneratorAdapter, ObjectAdapter

_SAMPLER_CHUNK = 64
"""Indices are drawn this many at a time, whatever the batch size, each lot under its own seed."""


def _dispatch(tasks: Iterator[tuple[int, Any, Task]], pool: Pool) -> Iterator[Step]:
    pending: collections.deque[tuple[int, int, Any, Task]] = collections.deque()

    def collect() -> Step:
        worker_id, position, mark, task = pending.popleft()
        return Step(position, len(task.indices), mark, pool.get(worker_id))

    for worker_id, (position, mark, task) in zip(itertools.cycle(range(pool.num_workers)), tasks):
        pool.submit(worker_id, task)
        pending.append((worker_id, position, mark, task))
        if len(pending) > pool.num_workers * pool.depth:
            yield collect()
    while pending:
        yield collect()


class OwnOrder:
    def __init__(self, config: WorkerConfig) -> None:
        self.dataset, self._options = config.dataset, config.options

    def progress(self) -> _C.Progress:
        return _C.Progress(self._options, len(self.dataset))

    def length(self) -> int:
        return len(self.dataset)

    def steps(self, cursor: _C.Cursor, pool: Pool) -> Iterator[Step]:
        return _dispatch(self._tasks(cursor), pool)

    def first_step(self, cursor: _C.Cursor, pool: Pool) -> Step | None:
        return next(self.steps(cursor, pool), None)

    def commit(self, step: Step) -> None:
        pass

    def _tasks(self, cursor: _C.Cursor) -> Iterator[tuple[int, None, Task]]:
        seed, epoch, salt, length = cursor.seed, cursor.epoch, cursor.salt, len(self.dataset)
        order = _C.Order(length, seed, epoch, self._options.shuffle)
        while found := self._options.batch_at(cursor, length):
            begin, count, position, cursor = found
            yield position, None, Task(seed, epoch, salt, begin, order.indices(begin, count))


class SourceOrder(OwnOrder):
    """That of a stream or a mixture whose samples Python makes. This process downloads for all."""

    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config)
        self._planner = _C.BatchPlanner(self.dataset._native, self._options)

    def progress(self) -> _C.Progress:
        return self._planner.progress(self._options, len(self.dataset))

    def steps(self, cursor: _C.Cursor, pool: Pool) -> Iterator[Step]:
        tasks = self._tasks(cursor)
        # By itself, since planning the next ones waits for their blocks.
        yield from _dispatch(itertools.islice(tasks, 1), pool)
        yield from _dispatch(tasks, pool)

    def _tasks(self, cursor: _C.Cursor) -> Iterator[tuple[int, None, Task]]:
        while found := self._options.batch_at(cursor, len(self.dataset)):
            indices = self._planner.prepare(cursor)
            if isinstance(self.dataset, Mixture):
                indices = list(map(PlannedIndex, indices))
            begin, _, position, cursor = found
            yield position, None, Task(cursor.seed, cursor.epoch, cursor.salt, begin, indices)


def nested_samplers(sampler: Any, found: list[Any]) -> list[Any]:
    found.append(sampler)
    for name, value in getattr(sampler, "__dict__", {}).items():
        is_sampler = isinstance(value, Sampler) or (name == "sampler" and value is not None)
        if is_sampler and not any(value is known for known in found):
            nested_samplers(value, found)
    return found


class _Mark(NamedTuple):
    """What a resume needs, once a batch has been handed over."""

    at_start: dict[str, Any]
    """The sampler's state at the start of the epoch."""
    digest: list[Any] | int | None = None
    """Of the epoch's indices so far. Earlier releases kept a CRC of the last one."""


class SamplerOrder:
    """Resumes by putting the sampler back as it was at the epoch's start, and drawing again."""

    def __init__(self, sampler: Iterable[Any], config: WorkerConfig, gives_batches: bool):
        self._sampler, self._options, self._gives_batches = sampler, config.options, gives_batches
        self._seeder = Seeder()
        self._memory = Memory(sampler, without=config.dataset)
        self._has_drawn = False
        self._mark = _Mark({})
        self._earlier: collections.deque[_Mark] = collections.deque(
            maxlen=_C.MOST_BATCHES_AHEAD + 1
        )

    def progress(self) -> _C.Progress:
        return _C.Progress(self._options, self._save, self._load, self._mismatches)

    def length(self) -> int:
        return len(cast(Sized, self._sampler))

    def steps(self, cursor: _C.Cursor, pool: Pool) -> Iterator[Step]:
        self._memory.begin()
        if cursor.position == cursor.turn == 0:
            self._mark = _Mark(self._read())
        return _dispatch(self._tasks(cursor, self._mark), pool)

    def first_step(self, cursor: _C.Cursor, pool: Pool) -> Step | None:
        self._memory.begin()
        mark, state, has_drawn = self._mark, self._read(), self._has_drawn
        try:
            return next(self.steps(cursor, pool), None)
        finally:
            self._mark, self._has_drawn = mark, has_drawn
            self._write(state)

    def commit(self, step: Step) -> None:
        self._earlier.append(self._mark)
        self._mark = step.mark

    def _parts(self) -> dict[str, Adapter]:
        """What the order depends on, besides the epoch and the global generators."""
        parts: dict[str, Adapter] = {}
        for depth, sampler in enumerate(nested_samplers(self._sampler, [])):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if isinstance(value, generators.KINDS) and not generators.is_global(value):
                    parts[f"{depth}.{name}"] = GeneratorAdapter("sampler", value)
            # With set_epoch, a state is a position in the epoch, which would be skipped twice.
            if hasattr(sampler, "load_state_dict") and not hasattr(sampler, "set_epoch"):
                parts[str(depth)] = ObjectAdapter("sampler", sampler)
        return parts

    def _empty_slots(self) -> dict[str, tuple[Any, str]]:
        """Attributes in which a sampler may yet put a generator, as Accelerate's does."""
        return {
            f"{depth}.{name}": (sampler, name)
            for depth, sampler in enumerate(nested_samplers(self._sampler, []))
            for name, value in getattr(sampler, "__dict__", {}).items()
            if value is None
        }

    def _read(self) -> dict[str, Any]:
        state = {"memory": self._memory.read()}
        for name, part in self._parts().items():
            # What cannot be stored must not stop a run. A resume notices if it mattered.
            with contextlib.suppress(AttributeError, TypeError, CheckpointError):
                state[name] = tree.copied(part.get())
        return state

    def _write(self, saved: dict[str, Any], with_memory: bool = True) -> None:
        if with_memory and "memory" in saved:
            self._memory.write(saved["memory"])
        for name, slot in self._empty_slots().items():
            if name in saved:
                setattr(*slot, generators.in_state(tree.decode(tree.copied(saved[name]))))
        for name, part in self._parts().items():
            if name in saved:
                part.set(tree.copied(saved[name]))

    def _save(self, inside: bool, back: int) -> Any:
        mark = self._earlier[-back] if back else self._mark if inside else _Mark(self._read())
        return {"sampler": mark.at_start, "last": mark.digest}

    def _load(self, saved: Any) -> None:
        if "sampler" in saved:
            self._mark = _Mark(tree.copied(saved["sampler"]), saved["last"])
            self._memory.begin()
            # Inside an epoch, the first replay does it, and minds what else is being restored.
            if self._has_drawn or self._mark.digest is None:
                self._write(self._mark.at_start)

    def _mismatches(self, saved: Any, inside: bool) -> list[str]:
        known = {"memory", *self._parts(), *self._empty_slots()}
        if inside and ("sampler" not in saved or saved["sampler"].keys() - known):
            return [
                (
                    "It was saved in the middle of an epoch with a different sampler. Use the same "
                    "sampler, or leave the loader out of the restore."
                )
            ]
        return []

    def _draw(self, seed: int, epoch: int) -> Iterator[Any]:
        keys = _C.Order(1, seed, epoch, False)
        with self._seeder:
            self._seeder.seed(keys.key_at(-1))
            for sampler in nested_samplers(self._sampler, []):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            items = iter(self._sampler)
        for number in itertools.count(2):
            with self._seeder:
                self._seeder.seed(keys.key_at(-number))
                if self._gives_batches:  # Copied, since some samplers fill one list again.
                    chunk = [list(batch) for batch in itertools.islice(items, 1)]
                else:
                    chunk = list(itertools.islice(items, _SAMPLER_CHUNK))
            if not chunk:
                return
            yield from chunk

    def _length(self, item: Any) -> int:
        return max(len(item), 1) if self._gives_batches else 1

    def _skip(self, items: Iterator[Any], position: int, saved: Any, digest: _C.Digest) -> None:
        skipped = 0
        for item in items:
            digest.add(item)
            if (skipped := skipped + self._length(item)) < position:
                continue
            last = zlib.crc32(repr(item).encode(errors="replace"))
            if skipped == position and (
                last == saved if type(saved) is int else digest.matches(saved)
            ):
                return
            break
        raise RuntimeError(
            f"cannot resume at sample {position}: the sampler gives a different order than when "
            "the checkpoint was saved. Make it depend only on set_epoch(), on the global "
            "generators, on its attributes, or on its state_dict(). To skip to the next epoch, "
            "call loader.set_epoch(loader.epoch + 1)."
        )

    def _tasks(self, cursor: _C.Cursor, mark: _Mark) -> Iterator[tuple[int, Any, Task]]:
        seed, epoch, salt, position = cursor.seed, cursor.epoch, cursor.salt, cursor.position
        items, digest = self._draw(seed, epoch), _C.Digest()
        is_first, self._has_drawn = not self._has_drawn, True
        if position > 0:
            rewinds = is_first and "memory" in mark.at_start
            with (
                self._memory.rewound(mark.at_start["memory"])
                if rewinds
                else contextlib.nullcontext()
            ):
                self._write(mark.at_start, not rewinds)
                self._skip(items, position, mark.digest, digest)
        elif cursor.turn > 0:
            self._write(mark.at_start)
        while group := list(itertools.islice(items, self._options.global_size)):
            if self._options.micro_batch_size is not None:
                digest.add_each(group)
                before, mark = mark, _Mark(mark.at_start, digest.saved())
                first, end = cursor.position, cursor.position + len(group)
                while found := self._options.batch_at(cursor, end):
                    begin, count, _, cursor = found
                    task = Task(seed, epoch, salt, begin, group[begin - first :][:count])
                    yield end, before if cursor.turn else mark, task
                continue
            if (own := share(group, self._options)) is None:
                return
            begin, indices = own
            length = len(group)
            if self._gives_batches:
                lengths = [self._length(batch) for batch in group]
                begin = sum(itertools.islice(itertools.cycle(lengths), begin))
                indices, length = indices[0], sum(lengths)
            digest.add_each(group)
            task = Task(seed, epoch, salt, position + begin, indices)
            position += length
            yield position, _Mark(mark.at_start, digest.saved()), task
