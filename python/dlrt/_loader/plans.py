"""Which indices make each batch: by dlrt's own order, or by a user's sampler."""

import collections
import contextlib
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any, cast

from torch.utils.data import Sampler

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._loader.job import Job, Pool, Step, share
from dlrt._loader.readers import Task
from dlrt._loader.seeding import Seeder
from dlrt._state import generators, tree
from dlrt._state.adapter import Adapter, ObjectAdapter

_SAMPLER_CHUNK = 64
"""Indices are drawn this many at a time, whatever the batch size, each lot under its own seed."""


def _dispatch(tasks: Iterator[tuple[int, Any, Task]], pool: Pool) -> Iterator[Step]:
    pending: collections.deque[tuple[int, int, Any, Task]] = collections.deque()

    def collect() -> Step:
        lane, position, mark, task = pending.popleft()
        return Step(position, len(task.indices), mark, pool.get(lane))

    for lane, (position, mark, task) in zip(itertools.cycle(range(pool.lanes)), tasks):
        pool.submit(lane, task)
        pending.append((lane, position, mark, task))
        if len(pending) > pool.lanes * pool.depth:
            yield collect()
    while pending:
        yield collect()


class OwnOrder:
    def __init__(self, job: Job) -> None:
        self.dataset, self._options = job.dataset, job.options

    def progress(self) -> _C.Progress:
        return _C.Progress(self._options, len(self.dataset))

    def size(self) -> int:
        return self._options.batch_count(len(self.dataset))

    def steps(self, cursor: _C.Cursor, pool: Pool) -> Iterator[Step]:
        return _dispatch(self._tasks(cursor.seed, cursor.epoch, cursor.position), pool)

    def first_step(self, cursor: _C.Cursor, pool: Pool) -> Step | None:
        return next(self.steps(cursor, pool), None)

    def commit(self, mark: None) -> None:
        pass

    def _tasks(self, seed: int, epoch: int, position: int) -> Iterator[tuple[int, None, Task]]:
        length = len(self.dataset)
        order = _C.Order(length, seed, epoch, self._options.shuffle)
        while found := self._options.slice_at(position, length):
            begin, count, position = found
            yield position, None, Task(seed, epoch, begin, order.indices(begin, count))


def nested_samplers(sampler: Any, found: list[Any]) -> list[Any]:
    found.append(sampler)
    for name, value in getattr(sampler, "__dict__", {}).items():
        is_sampler = isinstance(value, Sampler) or (name == "sampler" and value is not None)
        if is_sampler and not any(value is known for known in found):
            nested_samplers(value, found)
    return found


def _fingerprint(item: Any) -> int:
    return zlib.crc32(repr(item).encode(errors="replace"))


class SamplerOrder:
    """Resumes by putting the sampler back as it was at the epoch's start, and drawing again."""

    def __init__(self, sampler: Iterable[Any], options: _C.LoaderOptions, gives_batches: bool):
        self._sampler, self._options, self._gives_batches = sampler, options, gives_batches
        self._seeder = Seeder()
        self._at_start: dict[str, Any] = {}
        self._last: Any = None
        """The last index, or batch of indices, that was handed over."""
        self._last_fingerprint: int | None = None
        """In its place, after a restore."""

    def progress(self) -> _C.Progress:
        return _C.Progress(self._options, self._save, self._load, self._mismatches)

    def size(self) -> int:
        return self._options.batch_count(len(cast(Sized, self._sampler)))

    def steps(self, cursor: _C.Cursor, pool: Pool) -> Iterator[Step]:
        if cursor.position == 0:
            self._at_start = self._read()
        else:
            self._write(self._at_start)
        return _dispatch(self._tasks(cursor.seed, cursor.epoch, cursor.position), pool)

    def first_step(self, cursor: _C.Cursor, pool: Pool) -> Step | None:
        before = self._at_start, self._read()
        try:
            return next(self.steps(cursor, pool), None)
        finally:
            self._at_start = before[0]
            self._write(before[1])

    def commit(self, mark: Any) -> None:
        self._last, self._last_fingerprint = mark, None

    def _parts(self) -> dict[str, Adapter]:
        """What the order depends on, besides the epoch and the global generators."""
        parts: dict[str, Adapter] = {}
        for depth, sampler in enumerate(nested_samplers(self._sampler, [])):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if isinstance(value, generators.KINDS) and not generators.is_global(value):
                    parts[f"{depth}.{name}"] = generators.GeneratorAdapter("sampler", value)
            # With set_epoch, a state is a position in the epoch, which would be skipped twice.
            if hasattr(sampler, "load_state_dict") and not hasattr(sampler, "set_epoch"):
                parts[str(depth)] = ObjectAdapter("sampler", sampler)
        return parts

    def _read(self) -> dict[str, Any]:
        state = {}
        for name, part in self._parts().items():
            # What cannot be stored must not stop a run. A resume notices if it mattered.
            with contextlib.suppress(AttributeError, TypeError, CheckpointError):
                state[name] = tree.copied(part.get())
        return state

    def _write(self, saved: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            if name in saved:
                part.set(tree.copied(saved[name]))

    def _fingerprint_of_last(self) -> int:
        return (
            _fingerprint(self._last) if self._last_fingerprint is None else self._last_fingerprint
        )

    def _save(self, inside: bool) -> Any:
        if not inside:
            return {"sampler": self._read(), "last": None}
        return {"sampler": self._at_start, "last": self._fingerprint_of_last()}

    def _load(self, saved: Any) -> None:
        if "sampler" in saved:
            self._at_start, self._last_fingerprint = tree.copied(saved["sampler"]), saved["last"]
            self._write(self._at_start)

    def _mismatches(self, saved: Any, inside: bool) -> list[str]:
        if inside and ("sampler" not in saved or saved["sampler"].keys() - self._parts().keys()):
            return ["It stopped inside an epoch, and the sampler has changed since."]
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

    def _skip(self, items: Iterator[Any], position: int) -> None:
        skipped = 0
        for item in items:
            if (skipped := skipped + self._length(item)) >= position:
                if skipped == position and _fingerprint(item) == self._fingerprint_of_last():
                    return
                break
        raise RuntimeError(
            f"cannot resume at sample {position}: the sampler gives another order than it did "
            "before. Make it depend only on set_epoch(), on the global generators, on generators "
            "that are its attributes, or on its state_dict(). To go on from the next epoch, call "
            "loader.set_epoch(loader.epoch + 1)."
        )

    def _tasks(self, seed: int, epoch: int, position: int) -> Iterator[tuple[int, Any, Task]]:
        items = self._draw(seed, epoch)
        if position > 0:
            self._skip(items, position)
        while group := list(itertools.islice(items, self._options.global_size)):
            if (own := share(group, self._options)) is None:
                return
            begin, indices = own
            length = len(group)
            if self._gives_batches:
                lengths = [self._length(batch) for batch in group]
                begin = sum(itertools.islice(itertools.cycle(lengths), begin))
                indices, length = indices[0], sum(lengths)
            yield position + length, group[-1], Task(seed, epoch, position + begin, indices)
            position += length
