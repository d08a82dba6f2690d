"""One worker's stream of an IterableDataset, and its way back to a place in it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import get_worker_info

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._loader import libraries
from dlrt._loader.memory import Memory
from dlrt._loader.parts import own_generators
from dlrt._loader.protocols import WorkerConfig, share
from dlrt._loader.readers import COLLATE_KEY, collate, locate
from dlrt._loader.seeding import Seeder
from dlrt._loader.sharding import Opener
from dlrt._log import logger
from dlrt._state import tree
from dlrt._state.classes import Known


class Place(NamedTuple):
    """How far one worker's stream has been handed over. Earlier releases stored three fields."""

    taken: int = 0
    state: Any = None
    """The dataset's encoded state_dict at that point, if it has one."""
    ended: bool = False
    digest: list[Any] | None = None
    """Of all the samples taken."""
    last: list[Any] | None = None
    """Of the last batch: `taken` and `state` before it, its digest, and whether the sample before
    it drew."""


class Origin(NamedTuple):
    """What one worker's dataset begins an epoch with."""

    state: Any = None
    memory: Any = None
    """Only of a worker that outlives its epoch."""


class Opening(NamedTuple):
    """A stream's first task. Each later one is None."""

    seed: int
    epoch: int
    salt: int
    place: Place
    origin: Origin
    is_persistent: bool


class Reading(NamedTuple):
    place: Place
    samples: int
    """How many are this rank's."""
    batch: Any
    origin: Origin | None
    """With the first batch."""
    memory: Any
    """With the first batch and the last, for the next epoch."""
    opener: Opener | None


class StreamReader:
    def __init__(self, config: WorkerConfig, alone: contextlib.AbstractContextManager[Any]) -> None:
        self._config, self._dataset = config, config.dataset
        self._alone = alone
        # The stream's other generators may shuffle before it splits, and so must stay in step.
        own = own_generators(config.dataset, config.collate_fn)
        keyed = [part for part in own if part.is_in_transform and not part.path.endswith("/kw/rng")]
        self._seeder, self._has_transforms, self._has_drawn = Seeder(keyed), bool(keyed), False
        self._has_state = hasattr(config.dataset, "load_state_dict")
        self._is_whole = self._has_state and not libraries.has_unsaved_buffer(config.dataset)
        self._known = Known()
        self._memory: Memory | None = None
        self._state: Any = None
        self._taken, self._ended = 0, False
        self._samples: Iterator[Any] = iter(())
        self._digest, self._is_digest_whole = _C.Digest(), True

    def read(self, task: Opening | None) -> Reading:
        try:
            with self._seeder:
                return self._read(None if task is None else self._open(task))
        except Exception as error:
            locate(error, f"the iterable, after {self._taken} of its samples")
            raise

    def _read(self, origin: Origin | None) -> Reading:
        options, digest = self._config.options, _C.Digest()
        first, before, had_drawn = self._taken, self._state, self._has_drawn
        group = self._take(options.global_size)
        self._note_state()
        if self._state is not None or first == 0:
            digest.add_each(group[:1])
            of_first_sample = digest.saved()
            digest.add_each(group[1:])
        last = None if self._state is None else [first, before, digest.saved(), had_drawn]
        of_all = self._digest.saved() if self._is_digest_whole else None
        place = Place(self._taken, self._state, self._ended, of_all, last)
        memory = self._memory.read() if self._memory and (first == 0 or self._ended) else None
        if (own := share(group, options)) is None:
            return Reading(place._replace(taken=first), 0, None, origin, memory, None)
        begin, samples = own
        self._seeder.seed(_C.derive(self._keys.key_at(first + begin), COLLATE_KEY))
        batch = collate(self._config, samples)
        opener = Opener(of_first_sample, _columns(batch)) if first == 0 else None
        return Reading(place, len(samples), batch, origin, memory, opener)

    def _open(self, opening: Opening) -> Origin | None:
        place, origin = opening.place, opening.origin
        worker_id = info.id if (info := get_worker_info()) else 0
        of_worker = 1, _C.derive(opening.seed, worker_id), opening.epoch, False
        self._keys = _C.Order(*of_worker, opening.salt)
        self._common_keys, self._is_salted = _C.Order(*of_worker), opening.salt != 0
        if opening.is_persistent and self._memory is None:
            self._memory = Memory(self._dataset, only_seeds=self._has_state)
            self._memory.begin()
        if place.taken:
            if not self._go_on_from_state(opening):
                self._replay(opening)
            self._note_state()
            return None
        # Between epochs, a dataset that has not moved since it gave the state has no need of it.
        self._prepare(opening, None if origin.state is self._state else origin.state)
        if origin.state is None and not libraries.is_hugging_face(self._dataset):
            self._note_state()
            origin = origin._replace(state=self._state)
        if self._memory is not None:
            origin = origin._replace(memory=self._memory.read())
        self._begin(opening, 0)
        return origin

    def _prepare(self, opening: Opening, state: Any) -> None:
        # The same in every worker, so that they can agree on an order before they split it.
        self._seeder.seed(_C.Order(1, opening.seed, opening.epoch, False).key_at(-1))
        if self._memory is not None and opening.origin.memory is not None:
            self._memory.write(opening.origin.memory)
        if state is not None and self._is_whole:
            self._note_state()  # Shows the classes that the state may name.
            self._dataset.load_state_dict(tree.decode(tree.copied(state), self._known))
        elif libraries.is_hugging_face(self._dataset):
            self._dataset.load_state_dict(None)  # It would start from the last one again.

    def _begin(self, opening: Opening, taken: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            with self._alone:  # Hugging Face's adds a difference to a number in shared memory.
                self._dataset.set_epoch(opening.epoch)
        libraries.replace_clock_seeds(self._dataset, self._keys.key_at(-1))
        self._samples = iter(self._dataset)
        self._taken, self._ended, self._has_drawn = taken, False, False
        self._digest, self._is_digest_whole = _C.Digest(), True

    def _go_on_from_state(self, opening: Opening) -> bool:
        """A state is whole if the one before it gives the last batch again."""
        place = opening.place
        if place.state is None or not self._is_whole:
            return False
        if place.last is None:
            self._prepare(opening, place.state)
            self._begin(opening, place.taken)
            self._is_digest_whole = False
            return True
        taken, state, digest, had_drawn = place.last
        if taken == 0 or state is None:
            return False
        try:
            self._prepare(opening, state)
            self._begin(opening, taken)
            self._has_drawn = had_drawn
            self._take(place.taken - taken)
        except Exception as error:
            logger.info("the stream's load_state_dict() failed with %r", error)
            return False
        if self._taken != place.taken or not self._digest.matches(digest):
            logger.info(
                "the stream's state_dict() did not restore its position, so this epoch is "
                "replayed up to that position"
            )
            return False
        self._is_digest_whole = place.digest is not None
        if place.digest is not None:
            self._digest = _C.Digest(place.digest)
        return True

    def _replay(self, opening: Opening) -> None:
        place = opening.place
        self._prepare(opening, opening.origin.state)
        self._begin(opening, 0)
        while self._taken < place.taken and not self._ended:
            self._take(1)
        if self._taken != place.taken or (place.digest and not self._digest.matches(place.digest)):
            raise RuntimeError(
                f"cannot resume after {place.taken} samples: the stream gives different samples "
                "than when the checkpoint was saved. Seed its shuffles and augmentations, or use "
                "the global random generators, and do not change its files. If a field is "
                "expected to differ, such as a timestamp, start its name with an underscore. To "
                "skip to the next epoch, call loader.set_epoch(loader.epoch + 1)."
            )

    def _take(self, count: int) -> list[Any]:
        group: list[Any] = []
        while len(group) < count and not self._ended:
            # Ranks must agree on a shuffle that comes before they split. That draws at the first
            # sample, or now and then; an augmentation draws at each, and is to differ.
            keys = self._keys if self._has_drawn else self._common_keys
            self._seeder.seed(keys.key_at(self._taken))
            try:
                group.append(next(self._samples))
                self._taken += 1
                if self._is_salted:
                    self._has_drawn = self._has_transforms or self._seeder.has_drawn()
            except StopIteration:
                self._ended = True
        self._digest.add_each(group)
        return group

    def _note_state(self) -> None:
        self._state = None
        if self._is_whole:
            # A state that takes arguments, or cannot be stored, leaves a resume to replay.
            with contextlib.suppress(AttributeError, TypeError, CheckpointError):
                state = self._dataset.state_dict()
                self._state = tree.copied(tree.encode(state, "dataset", self._known))


def _is_texts(node: Any) -> bool:
    return type(node) in (list, tuple) and bool(node) and type(node[0]) is str


def _columns(batch: Any) -> list[list[Any]]:
    columns = []
    for leaf in tree_leaves(batch, is_leaf=_is_texts)[:16]:
        (digest := _C.Digest()).add(leaf)
        # Such as a mask, which says nothing of the samples.
        is_dense = type(leaf) is torch.Tensor and leaf.layout is torch.strided and leaf.dim() > 0
        if not (is_dense and len(leaf) > 1 and bool((leaf == leaf[0]).all())):
            columns.append(digest.saved())
    return columns
