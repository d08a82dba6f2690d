"""An IterableDataset: each worker has a stream of its own, and their batches come in turn."""

import collections
import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from dlrt import _C
from dlrt._loader import libraries
from dlrt._loader.memory import Memory
from dlrt._loader.protocols import Pool, Step, WorkerConfig
from dlrt._loader.sharding import check_split
from dlrt._loader.stream_reader import Opening, Origin, Place, Reading
from dlrt._log import logger
from dlrt._state import tree


class _WorkerState(NamedTuple):
    place: Place = Place()
    origin: Origin = Origin()
    memory: Any = None
    """What a persistent worker's next epoch begins with."""

    def after(self, reading: Reading) -> "_WorkerState":
        memory = self.memory if reading.memory is None else reading.memory
        return _WorkerState(reading.place, reading.origin or self.origin, memory)


class _Mark(NamedTuple):
    """What a resume needs, once a batch has been handed over."""

    workers: tuple[_WorkerState, ...]
    turn: int = 0
    epoch: int | None = None
    """That of the workers, or None if they are at the start of whichever comes next."""
    memory: Any = None
    """Of the trainer's own copy of the dataset, at the epoch's start."""


class Streams:
    def __init__(self, config: WorkerConfig, is_persistent: bool, is_unchecked: bool) -> None:
        """`is_unchecked` says that it is not known whether the dataset splits itself by rank."""
        self._config, self._is_persistent, self._is_unchecked = config, is_persistent, is_unchecked
        self._keeps_state = is_persistent or config.options.num_workers == 0
        is_changed = config.options.num_workers == 0 and not hasattr(
            config.dataset, "load_state_dict"
        )
        self._memory = Memory(config.dataset, only_seeds=not is_changed)
        if libraries.has_unseeded_shuffle(config.dataset):
            warnings.warn(
                "this stream was shuffled with no seed, so resuming in the middle of an epoch "
                "will fail. Pass seed= to its shuffle().",
                stacklevel=3,
            )
        self._has_read = False
        self._mark = _Mark((_WorkerState(),) * max(config.options.num_workers, 1))
        self._earlier: collections.deque[_Mark] = collections.deque(
            maxlen=_C.MOST_BATCHES_AHEAD + 1
        )

    def progress(self) -> _C.Progress:
        return _C.Progress(self._config.options, self._save, self._load, self._mismatches)

    def length(self) -> int:
        return len(self._config.dataset)

    def commit(self, step: Step) -> None:
        before, self._mark = step.mark
        if step.has_batch:
            self._earlier.append(before)

    @contextlib.contextmanager
    def forking(self, cursor: _C.Cursor) -> Iterator[None]:
        """Around the start of a process that is to read the epoch so far again."""
        self._memory.begin()
        if not self._needs_rewinding(cursor):
            yield
            return
        now = self._memory.read()
        self._memory.write(self._mark.memory)
        try:
            yield
        finally:
            self._memory.write(now)

    def _needs_rewinding(self, cursor: _C.Cursor) -> bool:
        is_here = self._config.options.num_workers == 0
        return is_here and cursor.position > 0 and self._mark.memory is not None

    def first_step(self, cursor: _C.Cursor, pool: Pool) -> Step | None:
        steps = self._steps(cursor, pool, checks_split=False)
        return next((step for step in steps if step.has_batch), None)

    def steps(self, cursor: _C.Cursor, pool: Pool) -> Iterator[Step]:
        checks_split = self._is_unchecked and cursor.position == 0
        self._is_unchecked = self._is_unchecked and not checks_split
        self._memory.begin()
        is_first, self._has_read = not self._has_read, True
        steps = self._steps(cursor, pool, checks_split)
        if self._needs_rewinding(cursor) and is_first:
            with self._memory.rewound(self._mark.memory):
                first = list(itertools.islice(steps, 1))
            yield from first
        elif self._needs_rewinding(cursor):
            self._memory.write(self._mark.memory)
        yield from steps

    def _steps(self, cursor: _C.Cursor, pool: Pool, checks_split: bool) -> Iterator[Step]:
        mark = self._mark if cursor.position else self._at_start(cursor.epoch)
        workers = list(mark.workers)
        if replayed := sum(p.taken for p, *_ in workers if p.state is None and not p.ended):
            logger.info("the loader resumes by reading %d samples again", replayed)
        in_turn = (*range(mark.turn, len(workers)), *range(mark.turn))
        running = collections.deque(
            worker_id for worker_id in in_turn if not workers[worker_id].place.ended
        )
        for worker_id in running:
            where = (
                cursor.seed,
                cursor.epoch,
                cursor.salt,
                workers[worker_id].place,
                workers[worker_id].origin,
            )
            pool.submit(worker_id, Opening(*where, self._is_persistent))
            for _ in range(pool.depth - 1):
                pool.submit(worker_id, None)
        before = mark
        while running:
            worker_id = running.popleft()
            reading: Reading = pool.get(worker_id)
            workers[worker_id] = workers[worker_id].after(reading)
            if not reading.place.ended:
                pool.submit(worker_id, None)
                running.append(worker_id)
            if checks_split and (reading.opener or not running):
                checks_split = False
                check_split(self._config.dataset, reading.opener)
            mark = _Mark(tuple(workers), (worker_id + 1) % len(workers), cursor.epoch, mark.memory)
            position = sum(each.place.taken for each in workers)
            yield Step(
                position, reading.samples, (before, mark), reading.batch, reading.samples > 0
            )
            before = mark if reading.samples else before

    def _at_start(self, epoch: int | None) -> _Mark:
        """Of that epoch; or with None, of the next."""
        mark = self._mark
        if not self._keeps_state:
            origins = [Origin()] * len(mark.workers)
        elif mark.epoch is None or mark.epoch == epoch:
            origins = [worker.origin for worker in mark.workers]
        else:
            origins = [Origin(worker.place.state, worker.memory) for worker in mark.workers]
        return _Mark(
            tuple(_WorkerState(origin=each) for each in origins), memory=self._memory.read()
        )

    def _save(self, inside: bool, back: int) -> Any:
        mark = self._earlier[-back] if back else self._mark if inside else self._at_start(None)
        return {
            "places": [list(worker.place) for worker in mark.workers],
            "origins": [[*worker.origin, worker.memory] for worker in mark.workers],
            "turn": mark.turn,
            "memory": mark.memory,
        }

    def _load(self, saved: Any) -> None:
        saved, count = tree.copied(saved), len(self._mark.workers)
        places = [Place(*place) for place in saved.get("places", [])]
        is_inside = any(place.taken for place in places)
        self._memory.begin()
        is_rewound_later = is_inside and not self._has_read and not self._config.options.num_workers
        if saved.get("memory") is not None and not is_rewound_later:
            self._memory.write(saved["memory"])
        if len(places) != count:
            self._mark = _Mark((_WorkerState(),) * count)
            return
        # Earlier releases kept the state for the next epoch in a place with nothing taken.
        origins = saved.get("origins") or [
            [None if p.taken else p.state, None, None] for p in places
        ]
        workers = (
            _WorkerState(p, Origin(*o[:2]), o[2]) for p, o in zip(places, origins, strict=True)
        )
        self._mark = _Mark(
            tuple(workers), saved["turn"], -1 if is_inside else None, saved.get("memory")
        )

    def _mismatches(self, saved: Any, inside: bool) -> list[str]:
        places = saved.get("places", [])
        if inside and len(places) != len(self._mark.workers):
            return [
                f"It was saved in the middle of an epoch with {len(places)} stream(s), one for "
                f"each worker, but now has {len(self._mark.workers)}. Use the same num_workers; "
                "it can only change between epochs."
            ]
        return []
