"""From a program's values to an encoded tree."""

import enum
import functools
import inspect
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import torch

from dlrt._errors import CheckpointError
from dlrt._state import classes, generators, metrics, scalars, shards, tensors
from dlrt._state.classes import Known, name_of

_MAX_DEPTH = 30  # Each level takes at most two of the 64 that C++ allows.
_AS_THEY_ARE = {type(None), bool, float}
_SEQUENCES: dict[type, str] = {tuple: "tuple", torch.Size: "torch.Size"}
_SETS: dict[type, str] = {set: "set", frozenset: "frozenset"}
_MAPPINGS: dict[type, str] = {OrderedDict: "OrderedDict", Counter: "Counter"}
_ENTRIES_ONLY = ("PerRank", "DataLoader", "MixedPrecision")


class _Refusal(Exception):
    """Gathers its path on the way up, so that the usual case builds no path at all."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[object] = []


def loads_itself(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def encode(value: Any, name: str, known: Known | None = None) -> Any:
    try:
        return _Encoder(known or Known()).encode(value, 0)
    except _Refusal as refusal:
        path = "/".join(map(str, [name, *reversed(refusal.path)]))
        raise CheckpointError(f"cannot save {path}: {refusal.reason}") from None


class _Encoder:
    def __init__(self, known: Known) -> None:
        self._known = known
        self._objects: Counter[str] = Counter()

    def _child(self, key: object, value: Any, depth: int) -> Any:
        kind = type(value)
        if (kind is str and value.isascii()) or (
            kind is torch.Tensor and value.layout is torch.strided and not value.is_quantized
        ):
            return value  # Nearly all of a large state, and the trainer is waiting.
        if depth >= _MAX_DEPTH:
            raise _Refusal(f"it contains itself, or is nested over {_MAX_DEPTH} deep. Flatten it.")
        try:
            return self.encode(value, depth + 1)
        except _Refusal as refusal:
            refusal.path.append(key)
            raise

    def _entries(self, value: Mapping[Any, Any], depth: int) -> dict[Any, Any]:
        child = self._child
        pairs = [(child(k, k, depth), child(k, v, depth)) for k, v in value.items()]
        try:
            return dict(pairs)
        except TypeError:
            raise _Refusal(
                "one of its keys is an object that cannot be saved as a key. Use a string, a "
                "number or a tuple."
            ) from None

    def _items(self, value: Any, depth: int) -> list[Any]:
        return [self._child(i, item, depth) for i, item in enumerate(value)]

    def encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is str:
            return value if value.isascii() else scalars.encode_text(value)
        if kind is int:
            return value if -(2**63) <= value < 2**63 else ("int", hex(value))
        if kind is dict:
            return self._entries(value, depth)
        if kind is list:
            return self._items(value, depth)
        if kind in _MAPPINGS:
            return (_MAPPINGS[kind], self._entries(value, depth))
        if kind in _SEQUENCES:
            return (_SEQUENCES[kind], *self._items(value, depth))
        if kind in _SETS:
            # Sorted, since a set's own order changes from one process to the next.
            return (_SETS[kind], *sorted(self._items(value, depth), key=repr))
        if kind is deque:
            return ("deque", self._items(value, depth), value.maxlen)
        if kind is slice:
            return ("slice", *self._items((value.start, value.stop, value.step), depth))
        if kind is defaultdict:
            factory = self._child("default_factory", value.default_factory, depth)
            return ("defaultdict", self._entries(value, depth), factory)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, depth)
        return scalars.encode(value) or self._object(value, depth)

    def _name(self, thing: Any) -> str:
        if not self._known.admits(thing):
            name = classes.short(name_of(thing))
            raise _Refusal(
                f"a resumed job could not restore {name}, because it was not in the state when "
                "this job started. Put it there before restore(), or call "
                f"torch.serialization.add_safe_globals([{name}])."
            )
        return name_of(thing)

    def _tensor(self, value: torch.Tensor, depth: int) -> Any:
        if torch.nn.parameter.is_lazy(value):
            return ("lazy",)
        if shards.is_sharded(value):
            try:
                return shards.encode(value, lambda local: self._tensor(local, depth))
            except ValueError as error:
                raise _Refusal(str(error)) from None
        if not tensors.is_wrapper(value):
            return tensors.encode(value)
        inner, context = tensors.flattened(value)
        parts = self._entries(inner, depth), self._child("context", context, depth)
        return (
            "subclass",
            self._name(type(value)),
            *parts,
            list(value.shape),
            list(value.stride()),
        )

    def _object(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, enum.Enum):
            return ("enum", self._name(kind), value.name, self._enum_value(value, depth))
        if classes.is_named_tuple(kind):
            fields = ("tuple", *value._fields)
            return ("namedtuple", self._name(kind), fields, *self._items(value, depth))
        if isinstance(value, generators.KINDS) and not isinstance(value, random.SystemRandom):
            state = self._child("state", generators.get_state(value), depth)
            return ("generator", generators.kind_of(value), state)
        if isinstance(value, functools.partial):
            return ("partial", *self._items((value.func, value.args, value.keywords), depth))
        if isinstance(value, type) or inspect.isroutine(value):
            return ("reference", self._name(value))
        if entry := next((name for name, it in self._known.entries.items() if it is value), None):
            return ("entry", entry)
        if kind.__name__ in _ENTRIES_ONLY and kind.__module__.startswith(("dlrt.", "torch.")):
            raise _Refusal(
                f"a {kind.__name__} must be a top-level entry of the state, not nested inside "
                "another entry."
            )
        if loads_itself(value):
            return self._stateful(value, depth)
        if not classes.is_plain(value):
            raise _Refusal(
                f"a {kind.__module__}.{kind.__qualname__} cannot be stored. Turn it into plain "
                "values, or give it state_dict() and load_state_dict()."
            )
        items: Any = None
        if isinstance(value, dict | list):
            items = (
                self._entries(value, depth)
                if isinstance(value, dict)
                else self._items(value, depth)
            )
        is_own_dict = getattr(value, "__dict__", None) is value
        attributes = None if is_own_dict else self._entries(classes.fields_of(value), depth)
        return ("object", self._name(kind), attributes, items)

    def _enum_value(self, member: enum.Enum, depth: int) -> Any:
        """For a reader that lacks the class, and for flags that are combined."""
        is_simple = type(member.value) in (int, float, str, bool)
        return self._child("value", member.value, depth) if is_simple else None

    def _stateful(self, value: Any, depth: int) -> Any:
        name, known = name_of(type(value)), self._known
        self._objects[name] += 1
        if not known.fixed:
            known.objects[name] = max(known.objects[name], self._objects[name])
        if self._objects[name] > known.objects[name]:
            raise _Refusal(
                f"a resumed job would have no {type(value).__name__} there to load it into. "
                "Create it before restore()."
            )
        state = self._child("state_dict()", metrics.state_of(value), depth)
        return ("stateful", self._name(type(value)), state)
