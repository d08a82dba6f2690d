"""Lends the process's global generators to a dataset, seeded for each sample."""

import array
import ctypes
import functools
import random
import struct
from typing import Any

import numpy as np

from dlrt import _C

_WORDS = list(range(1_000_001, 1_000_625))
_POSITION, _GAUSSIAN = 123, 0.123456789


def _offset(owner: object, content: bytes) -> int:
    return ctypes.string_at(id(owner), type(owner).__basicsize__).index(content)


@functools.cache
def _offsets() -> tuple[int, int]:
    """Where NumPy's generator keeps its Gaussian, and Python's its state. That is private, so it is
    found by giving spare ones a known state. Raises ValueError if it is not as expected."""
    words, position = array.array("I", _WORDS).tobytes(), struct.pack("i", _POSITION)
    numpy: Any = np.random.RandomState()
    numpy.set_state(("MT19937", _WORDS, _POSITION, 1, _GAUSSIAN))
    twister = ctypes.string_at(numpy._bit_generator.ctypes.state_address, len(words) + 4)
    gaussian = _offset(numpy, struct.pack("d", _GAUSSIAN)) - 8
    if twister != words + position or ctypes.c_int.from_address(id(numpy) + gaussian).value != 1:
        raise ValueError("NumPy's layout is unknown")
    python = random.Random()
    python.setstate((3, (*_WORDS, _POSITION), None))
    return gaussian, _offset(python, position + words)


def _addresses(numpy: Any, python: random.Random) -> list[int]:
    if type(numpy._bit_generator) is not np.random.MT19937:
        raise ValueError("the program has given NumPy another generator")
    gaussian, state = _offsets()
    words, position = numpy._bit_generator.ctypes.state_address, id(python) + state
    return [words, words + 4 * len(_WORDS), id(numpy) + gaussian, position + 4, position]


def _seed_slowly(key: int) -> None:
    np.random.seed(_C.derive(key, 1) % 2**32)
    np.random.set_state({**np.random.get_state(legacy=False), "has_gauss": 0})
    random.seed(_C.derive(key, 2))


class Seeder:
    """Inside `with`, `seed` and `fetch` may be called. Leaving puts the generators back."""

    def __init__(self) -> None:
        numpy: Any = np.random.mtrand._rand
        python = vars(random)["_inst"]
        self._kept_alive = numpy._bit_generator
        try:
            addresses = _addresses(numpy, python)
        except ValueError:
            addresses = [0] * 5
        self._is_slow = not any(addresses)
        self._native = _C.Seeder(addresses, python, _seed_slowly)
        self.seed, self.fetch = self._native.seed, self._native.fetch

    def __enter__(self) -> None:
        self._native.borrow()
        if self._is_slow:
            self._saved = np.random.get_state(legacy=False), random.getstate()

    def __exit__(self, *_: object) -> None:
        if self._is_slow:
            np.random.set_state(self._saved[0])
            random.setstate(self._saved[1])
        self._native.give_back()
