"""Presents a program's objects to the C++ manager as trees of tensors and plain values."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._state import classes
from dlrt._state.adapter import (
    ADAPTERS,
    Adapter,
    AmbientAdapter,
    Native,
    StateDictAdapter,
    ValueAdapter,
)

# Importing an adapter's file is what puts it to use.
from dlrt._state import model, optimizer, schedule  # isort: skip  # noqa: F401


@dataclass(frozen=True)
class PerRank:
    """Marks an entry of a state as different on each rank, so that each rank saves its own.

    Args:
        value: The entry.
    """

    value: Any


def unmarked(state: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise TypeError("state must map names to objects, as in dict(model=model)")
    return {name: item.value if isinstance(item, PerRank) else item for name, item in state.items()}


def models_in(state: Mapping[str, Any]) -> dict[str, torch.nn.Module]:
    return {name: value for name, value in state.items() if isinstance(value, torch.nn.Module)}


def adapt(state: Mapping[str, Any], takes_values: bool = False) -> list[tuple[str, _C.Stateful]]:
    """With `takes_values`, an entry that cannot be restored in place is replaced in `state`."""
    objects = unmarked(state)
    adapters: list[Adapter] = []
    adapted = []

    def put(name: str, value: Any) -> None:
        target: Any = state
        target[name] = PerRank(value) if isinstance(state[name], PerRank) else value

    def adapter_for(name: str, value: Any) -> Adapter:
        others = {key: other for key, other in objects.items() if other is not value}
        if takes_values and StateDictAdapter.is_state_dict(value):
            return StateDictAdapter(name, value, others)
        for kind in ADAPTERS:
            if kind.understands(value):
                return kind(name, value, others)
        if takes_values and not isinstance(value, torch.utils.data.DataLoader):
            return ValueAdapter(name, value, others, functools.partial(put, name))
        _refuse(name, value)

    for name, value in objects.items():
        is_own = isinstance(state[name], PerRank)
        if _is_native(value):
            native = value._native
        else:
            adapters.append(adapter := adapter_for(name, value))
            native = _C.stateful(adapter)
            is_own = is_own or adapter.is_per_rank
        adapted.append((name, _C.per_rank(native) if is_own else native))
    for adapter in adapters:
        adapter.note_peers(adapters)
    return adapted


def ambient_generators() -> _C.Stateful:
    return _C.stateful(AmbientAdapter("random", None))


def _is_native(value: object) -> bool:
    """A subclass with a state_dict of its own has more to save than the C++ object knows of."""
    return isinstance(value, Native) and type(value).state_dict is Native.state_dict


def _refuse(name: str, value: Any) -> NoReturn:
    if isinstance(value, torch.utils.data.DataLoader):
        advice = "It has no position to save: leave it out, or use dlrt.DataLoader.from_torch."
    elif classes.has_fields(value) and not classes.is_data(type(value)):
        advice = "Put its values in a dict, or give it state_dict() and load_state_dict()."
    else:
        advice = "Put it in a dict as plain values, or give it state_dict() and load_state_dict()."
    raise CheckpointError(
        f"cannot save {name}: a {type(value).__name__} cannot be restored in place. {advice}"
    )
