"""Finds what a dataset or a sampler is made of: its attributes, theirs, and so on."""

import collections
import functools
import inspect
import itertools
import logging
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dlrt._state import classes, generators

_MAX_DEPTH = 16
_MAX_PARTS = 200_000
_MAX_WIDTH = 64
_MAX_OBJECTS = 1024
"""A container is entered if it is no wider than the first; or if it holds objects, the second; or
if it holds datasets or functions."""
_LEAVES = (str, bytes, int, float, types.NoneType, np.generic)
_CLOSED = (type, types.ModuleType, logging.Logger, torch.Tensor, np.ndarray, *generators.KINDS)
_INDEXED_DATA = (Mapping, Sequence, torch.Tensor, np.ndarray, np.generic)
_LIBRARIES = ("torch.", "numpy.", "datasets.", "dlrt.")


class Part(NamedTuple):
    path: str
    value: Any
    is_in_transform: bool = False
    """Whether it is reached through something that is called, as a transform is."""
    is_global: bool = False


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _globals_of(function: Any) -> dict[str, Any]:
    if (function.__module__ or "").startswith(_LIBRARIES):
        return {}
    known = function.__globals__
    named = {name: known[name] for name in _names_in(function.__code__) if name in known}
    # Another module's functions would lead through all of its library.
    return {
        name: value
        for name, value in named.items()
        if not inspect.isroutine(value) or getattr(value, "__globals__", None) is known
    }


def _used_globals(value: Any) -> dict[str, Any]:
    if inspect.isfunction(value):
        return _globals_of(value)
    found: dict[str, Any] = {}
    for name in ("__getitem__", "__getitems__", "__iter__", "__call__"):
        if inspect.isfunction(method := getattr(type(value), name, None)):
            found |= _globals_of(method)
    return found


def _is_data(value: Any, depth: int = 0) -> bool:
    """By its first items. What starts with numbers or text is not taken to hold a generator."""
    if isinstance(value, (*_LEAVES, torch.Tensor, np.ndarray)):
        return True
    if not isinstance(value, dict | list | tuple) or depth == 4:
        return False
    items = itertools.islice(value.values() if isinstance(value, dict) else value, 4)
    return all(_is_data(item, depth + 1) for item in items)


def _members(value: Any, wants_lists: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        if len(value) <= _MAX_WIDTH:
            return entries
        first = next(iter(value.values() if isinstance(value, dict) else value))
        if wants_lists and type(first) is list:
            return itertools.islice(entries, _MAX_PARTS)
        is_dataset = hasattr(type(first), "__getitem__") and not isinstance(first, _INDEXED_DATA)
        is_part = is_dataset or callable(first) or isinstance(first, generators.KINDS)
        return entries if is_part or (len(value) <= _MAX_OBJECTS and not _is_data(value)) else ()
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    if inspect.ismethod(value):
        return {"self": value.__self__, "func": value.__func__}.items()
    if inspect.isfunction(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]
        return [*held, ("defaults", value.__defaults__)]
    return classes.fields_of(value).items() if classes.has_fields(value) else ()


def parts_of(
    root: Any, is_left_out: Callable[[Any], bool] = lambda _: False, wants_lists: bool = False
) -> Iterator[Part]:
    """Each once, nearest first, in an order that is the same in every job."""
    waiting = collections.deque([(Part("", root), 0)])
    seen = {id(root): root}
    while waiting:
        part, depth = waiting.popleft()
        yield part
        value = part.value
        if depth == _MAX_DEPTH or isinstance(value, _CLOSED):
            continue
        is_called = depth > 0 and callable(value) and not isinstance(value, Iterable)
        members = _members(value, wants_lists)
        used = () if isinstance(value, dict | list | tuple) else _used_globals(value).items()
        for entries, is_global in ((members, part.is_global), (used, True)):
            for key, member in entries:
                if (
                    not isinstance(member, _LEAVES)
                    and id(member) not in seen
                    and len(seen) < _MAX_PARTS
                    and not is_left_out(member)
                ):
                    seen[id(member)] = member
                    name = key if isinstance(key, str | int | tuple) else "key"
                    inner = Part(
                        f"{part.path}/{name}", member, part.is_in_transform or is_called, is_global
                    )
                    waiting.append((inner, depth + 1))


def is_own_generator(value: object) -> bool:
    is_kind = isinstance(value, generators.KINDS) and type(value).__name__ != "SystemRandom"
    return is_kind and not generators.is_global(value)


def own_generators(dataset: Any, collate_fn: Any) -> list[Part]:
    parts = list(parts_of(dataset))
    if len(parts) >= _MAX_PARTS:
        warnings.warn(
            f"dlrt searched only the first {_MAX_PARTS} objects of this dataset for random "
            "generators, and does not seed any that are nested deeper. Store each generator "
            "directly in an attribute of the dataset.",
            stacklevel=2,
        )
    found = [part for part in parts if is_own_generator(part.value)]
    for part in parts_of(collate_fn, lambda value: value is dataset):
        if is_own_generator(part.value) and not any(part.value is each.value for each in found):
            found.append(Part("collate_fn" + part.path, part.value, is_in_transform=True))
    return found
