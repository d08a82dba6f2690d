"""Lends the process's global generators, and a dataset's own, to each sample with its own seed."""

import array
import bisect
import ctypes
import functools
import random
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from dlrt import _C
from dlrt._loader.parts import Part, own_generators
from dlrt._log import logger
from dlrt._state import generators

_NUMPY, _PYTHON, _OWN = 1, 2, 4
"""What a sample's key is derived with for each. 0 is torch's, and 3 is `collate_fn`'s."""
_WORDS = 624
_POINTER = struct.calcsize("P")
# CPython's Random is its header, a position and the words. NumPy's RandomState is its header, a
# table of methods, a bit generator, that one's five pointers and a pointer to those, and then its
# cached Gaussian.
_PYTHON_POSITION = object.__basicsize__
_NUMPY_GAUSSIAN = object.__basicsize__ + 8 * _POINTER


@functools.cache
def _has_known_layouts() -> bool:
    """Whether C++ may write the states in place, which is ten times as quick as the public way."""
    words, position, gaussian = list(range(1_000_001, 1_000_001 + _WORDS)), 123, 0.123456789
    numpy: Any = np.random.RandomState()
    numpy.set_state(("MT19937", words, position, 1, gaussian))
    python = random.Random()
    python.setstate((3, (*words, position), None))
    as_bytes, at = array.array("I", words).tobytes(), struct.pack("i", position)
    expected = [
        (numpy._bit_generator.ctypes.state_address, as_bytes + at),
        (id(numpy) + _NUMPY_GAUSSIAN, struct.pack("i", 1)),
        (id(numpy) + _NUMPY_GAUSSIAN + 8, struct.pack("d", gaussian)),
        (id(python) + _PYTHON_POSITION, at + as_bytes),
    ]
    is_known = all(ctypes.string_at(place, len(held)) == held for place, held in expected)
    if not is_known:
        logger.info(
            "dlrt's fast seeding does not support this NumPy or Python version. Samples get the "
            "same random numbers, but more slowly."
        )
    return is_known


def _seed_numpy(key: int) -> None:
    np.random.set_state(("MT19937", np.array(_C.twister_words(key, _NUMPY), np.uint32), 0, 0, 0.0))


def _seed_python(key: int) -> None:
    random.setstate((3, (*_C.twister_words(key, _PYTHON), 0), None))


def _seed_with_another_bit_generator(key: int) -> None:
    np.random.seed(_C.derive(key, _NUMPY) % 2**32)
    np.random.set_state({**np.random.get_state(legacy=False), "has_gauss": 0})
    random.seed(_C.derive(key, _PYTHON))


def seed_generator(generator: Any, key: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        if type(bits).__name__ == "PCG64":  # The usual one, whose own seeding is slow.
            state = {"state": key << 64 | _C.derive(key, 0), "inc": _C.derive(key, 1) << 1 | 1}
            bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
        else:
            bits.state = type(bits)(key).state
    elif type(generator._bit_generator) is np.random.MT19937:
        generator.seed(divmod(key, 2**32))
    else:
        generator.set_state(
            np.random.RandomState(type(generator._bit_generator)(key)).get_state(False)
        )


def _seeders_of(own: Sequence[Part]) -> list[Callable[[int], None]]:
    """Generators that the user has seeded alike, as for an image and its mask, stay in step."""
    numbers: dict[str, int] = {}
    seeders: list[Callable[[int], None]] = []
    for part in own:
        (state := _C.Digest()).add(generators.get_state(part.value))
        number = _OWN + zlib.crc32(part.path.encode(errors="replace"))
        number = numbers.setdefault(repr((generators.kind_of(part.value), state.saved())), number)
        seeders.append(functools.partial(_seed_own, part.value, number))
    return seeders


def _seed_own(generator: Any, number: int, key: int) -> None:
    seed_generator(generator, _C.derive(key, number))


def _call_each(calls: Sequence[Callable[[int], None]], key: int) -> None:
    for call in calls:
        call(key)


class Seeder:
    """Inside `with`, `seed` and `fetch` may be called. Leaving puts the generators back."""

    def __init__(self, own: Sequence[Part] = (), tell: Callable[[int], None] | None = None) -> None:
        """`tell` is given each key."""
        numpy: Any = np.random.mtrand._rand
        python = vars(random)["_inst"]
        self._kept_alive = bits = numpy._bit_generator
        addresses, calls = [0] * 5, list[Callable[[int], None]]()
        if type(bits) is not np.random.MT19937:
            calls.append(_seed_with_another_bit_generator)
        elif _has_known_layouts():
            words, position = bits.ctypes.state_address, id(python) + _PYTHON_POSITION
            addresses = [
                words,
                words + 4 * _WORDS,
                id(numpy) + _NUMPY_GAUSSIAN,
                position + 4,
                position,
            ]
        else:
            calls += [_seed_numpy, _seed_python]
        self._borrowed = [*([numpy, python] if calls else []), *(part.value for part in own)]
        self._is_slow = bool(calls)
        calls += _seeders_of(own)
        calls += [tell] if tell else []
        self._native = _C.Seeder(addresses, python)
        self._native.set_others(functools.partial(_call_each, calls) if calls else None)
        self.seed, self.fetch = self._native.seed, self._native.fetch

    def has_drawn(self) -> bool:
        """From a global generator, since the last `seed`."""
        if not self._is_slow or self._native.has_drawn():
            return self._native.has_drawn()
        numpy: Any = np.random.get_state(legacy=False)
        return bool(random.getstate()[1][-1] != 0 or numpy["state"].get("pos") != 0)

    def __enter__(self) -> None:
        self._native.borrow()
        self._saved = self._borrowed and list(map(generators.get_state, self._borrowed))

    def __exit__(self, *_: object) -> None:
        for generator, state in zip(self._borrowed, self._saved, strict=True):
            generators.set_state(generator, state)
        self._native.give_back()


class KeyedParts:
    """A `ConcatDataset` that seeds only the generators of the part that a sample comes from."""

    def __init__(self, whole: ConcatDataset[Any]) -> None:
        self._whole, self._key = whole, 0
        self._own: dict[int, list[Part]] = {}
        self._seeders: dict[int, list[Callable[[int], None]]] = {}

    def note_key(self, key: int) -> None:
        self._key = key

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self._whole.cumulative_sizes, index % len(self._whole))
        if number not in self._own:
            self._own[number] = own_generators(self._whole.datasets[number], None)
            self._seeders[number] = _seeders_of(self._own[number])
        states = [generators.get_state(part.value) for part in self._own[number]]
        try:
            _call_each(self._seeders[number], self._key)
            return self._whole[index]
        finally:
            for part, state in zip(self._own[number], states, strict=True):
                generators.set_state(part.value, state)
