"""Presents a program's objects to the C++ manager as trees of tensors and plain values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._state import generators
from dlrt._state.adapter import Adapter, DictAdapter, Native, ObjectAdapter, TensorAdapter
from dlrt._state.model import ModelAdapter
from dlrt._state.optimizer import OptimizerAdapter


@dataclass(frozen=True)
class PerRank:
    """Marks an entry of a manager's state as each rank's own, and not a copy of rank 0's."""

    value: Any


def unmarked(state: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise TypeError("state must map names to objects, as in dict(model=model)")
    return {name: item.value if isinstance(item, PerRank) else item for name, item in state.items()}


def models_in(state: Mapping[str, Any]) -> dict[str, torch.nn.Module]:
    return {name: value for name, value in state.items() if isinstance(value, torch.nn.Module)}


def adapt(state: Mapping[str, Any]) -> list[tuple[str, _C.Stateful]]:
    objects = unmarked(state)
    models = models_in(objects)
    adapted = []
    for name, value in objects.items():
        native = value._native if _is_native(value) else _C.stateful(_adapter(name, value, models))
        is_own = isinstance(state[name], PerRank) or isinstance(value, generators.KINDS)
        adapted.append((name, _C.per_rank(native) if is_own else native))
    return adapted


def ambient_generators() -> _C.Stateful:
    return _C.stateful(generators.AmbientAdapter("random", None))


def _is_native(value: object) -> bool:
    """A subclass with a state_dict of its own has more to save than the C++ object knows of."""
    return isinstance(value, Native) and type(value).state_dict is Native.state_dict


def _adapter(name: str, value: Any, models: Mapping[str, torch.nn.Module]) -> Adapter:
    if isinstance(value, torch.nn.Module):
        return ModelAdapter(name, value)
    if isinstance(value, torch.optim.Optimizer) and OptimizerAdapter.understands(value):
        return OptimizerAdapter(name, value, models)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return ObjectAdapter(name, value)
    if isinstance(value, torch.Tensor):
        return TensorAdapter(name, value)
    if isinstance(value, dict):
        return DictAdapter(name, value)
    if isinstance(value, generators.KINDS):
        return generators.GeneratorAdapter(name, value)
    if isinstance(value, torch.utils.data.DataLoader):
        advice = "It has no position to save: leave it out, or use dlrt.DataLoader."
    else:
        advice = "Put it in a dict, or give it state_dict() and load_state_dict()."
    raise CheckpointError(
        f"cannot save {name}: a {type(value).__name__} cannot be restored in place. {advice}"
    )
