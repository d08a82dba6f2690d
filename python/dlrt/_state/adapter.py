"""The adapter that C++ calls, and its forms for objects that need no special knowledge."""

import abc
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, ClassVar

import numpy as np
import torch

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._state import classes, generators, metrics, tree
from dlrt._state.classes import Known

_SIMPLE = {type(None), bool, int, float, str, torch.Tensor}


ADAPTERS: list[type["Adapter"]] = []
"""Every subclass of `Adapter` that has been imported, in the order in which they are asked."""


class Native:
    """A dlrt object whose state is in C++, where the manager reaches it directly."""

    _native: _C.Stateful

    def state_dict(self) -> dict[str, Any]:
        """Returns the state, for a script that saves it without a `CheckpointManager`."""
        state: dict[str, Any] = tree.decode(self._native.state_dict())
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the state.

        Args:
            state_dict: What `state_dict()` returned.
        """
        self._native.load_state_dict(tree.encode(state_dict, "state_dict"))


class Adapter(abc.ABC):
    """Saves and restores one kind of entry of a state. It is the Python side of `dlrt::Stateful`.

    A subclass needs only `understands`, `read` and `write`. cpp/include/dlrt/stateful.h explains
    the other methods, whose trees are encoded as `tree` describes.
    """

    generality = 0
    """Of several classes that understand an entry, the least general gets it."""
    role = _C.Role.OTHER
    fenced = False
    has_script_state = True
    """Whether a script may change it between steps, as opposed to training alone."""
    is_per_rank = False
    """Whether each rank has a state of its own."""

    def __init_subclass__(cls) -> None:
        ADAPTERS.append(cls)
        ADAPTERS.sort(key=lambda each: each.generality)

    def __init__(self, name: str, target: Any, others: Mapping[str, Any] | None = None) -> None:
        self.name = name
        self.target = target
        self.known = Known(others)

    @staticmethod
    def understands(value: Any) -> bool:
        """Whether this class is for that entry."""
        return False

    @abc.abstractmethod
    def read(self) -> Any:
        """The state of `self.target`, as tensors, containers and other plain values."""

    @abc.abstractmethod
    def write(self, state: Any) -> None:
        """Gives `self.target`, in place, a state that `read` returned in some job."""

    def note_peers(self, adapters: list["Adapter"]) -> None:  # noqa: B027
        """Is given all the adapters of the state, itself among them."""

    def parameters(self) -> list[torch.Tensor]:
        return []

    def weights(self) -> list[tuple[str, torch.Tensor]]:
        return []

    def buffers(self) -> list[tuple[str, torch.Tensor]]:
        return []

    def get_script_state(self) -> Any:
        return self.get()

    def set_script_state(self, encoded: Any) -> None:
        self.set(encoded)

    def per_rank_keys(self) -> list[str]:
        return self.target._native.per_rank_keys() if isinstance(self.target, Native) else []

    def self_loading_prefixes(self) -> list[str]:
        return []

    def settings(self) -> Any:
        return None

    def reschedule(self, has_new_settings: bool) -> None:  # noqa: B027
        pass

    def note_start(self) -> None:
        self.known.fixed = False
        self.get()
        self.known.fixed = True

    def check_restorable(self) -> None:  # noqa: B027
        pass

    def get(self) -> Any:
        return tree.encode(self.read(), self.name, self.known)

    def outline(self) -> Any:
        return self.get()

    def outline_for(self, saved: Any, saved_settings: Any) -> Any:
        return self.outline()

    def mismatches(self, saved: Any) -> list[str]:
        return tree.unknown_names(saved, self.known)

    def decoded(self, encoded: Any) -> Any:
        return tree.decode(encoded, self.known, self.read())

    def set(self, encoded: Any) -> None:
        try:
            self.write(self.decoded(encoded))
        except Exception as error:
            raise CheckpointError(
                f'cannot restore "{self.name}": {type(error).__name__}: {error}\n'
                "  Other objects may already be restored. To leave this one out, pass only= or "
                "take it out of the state."
            ) from error

    def refuse_as_empty(self, advice: str) -> None:
        raise CheckpointError(
            f"cannot save {self.name}: the state_dict() of this {type(self.target).__name__} is "
            f"empty, so nothing of it would be restored. Leave it out, or {advice}."
        )


class ObjectAdapter(Adapter):
    generality = 2

    def __init__(self, name: str, target: Any, others: Mapping[str, Any] | None = None) -> None:
        super().__init__(name, target, others)
        self._is_scaler = hasattr(target, "unscale_") or hasattr(target, "autocast")
        # Training itself moves a loader, a sampler, a scaler and an optimizer.
        self.has_script_state = not (
            isinstance(target, Iterable | torch.optim.Optimizer) or self._is_scaler
        )

    @staticmethod
    def understands(value: Any) -> bool:
        return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")

    def read(self) -> Any:
        return self.target.state_dict()

    def write(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def check_restorable(self) -> None:
        state = self.read()
        is_empty = state is None or (isinstance(state, dict) and not state)
        # A scaler that is turned off has nothing, and an attribute may yet be filled.
        is_attribute = any(state is each for each in classes.fields_of(self.target).values())
        if is_empty and not self._is_scaler and not is_attribute:
            self.refuse_as_empty("have state_dict() return what changes")


class GeneratorAdapter(Adapter):
    generality = 3
    has_script_state = False
    is_per_rank = True
    _in_a_state: ClassVar[weakref.WeakSet["GeneratorAdapter"]] = weakref.WeakSet()

    @staticmethod
    def understands(value: Any) -> bool:
        return isinstance(value, generators.KINDS)

    @classmethod
    def holds(cls, generator: object) -> bool:
        """Whether it is an entry of some manager's state."""
        return any(each.target is generator for each in cls._in_a_state)

    def note_start(self) -> None:
        self._in_a_state.add(self)

    def read(self) -> Any:
        return generators.get_state(self.target)

    def write(self, state: Any) -> None:
        generators.set_state(self.target, state)


class MetricAdapter(Adapter):
    is_per_rank = True

    @staticmethod
    def understands(value: Any) -> bool:
        return metrics.is_metric(value)

    def read(self) -> Any:
        return metrics.get_states(self.target)

    def write(self, state: Any) -> None:
        metrics.set_states(self.target, state)


class AmbientAdapter(Adapter):
    def read(self) -> Any:
        return generators.get_ambient()

    def write(self, state: Any) -> None:
        generators.set_ambient(state)

    def decoded(self, encoded: Any) -> Any:
        return tree.decode(encoded)


class TensorAdapter(Adapter):
    generality = 3
    role = _C.Role.IN_PLACE

    @staticmethod
    def understands(value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def read(self) -> Any:
        return self.target

    def write(self, state: Any) -> None:
        with torch.no_grad():
            self.target.copy_(state)


class ValueAdapter(Adapter):
    """A number, a string, a tuple or another value that only its holder can replace."""

    role = _C.Role.IN_PLACE

    def __init__(
        self, name: str, target: Any, others: Mapping[str, Any], replace: Callable[[Any], None]
    ) -> None:
        super().__init__(name, target, others)
        self._replace = replace

    def read(self) -> Any:
        return self.target

    def write(self, state: Any) -> None:
        self._replace(state)


class StateDictAdapter(Adapter):
    """A module's `state_dict()`, which reaches the module only if it is filled in place."""

    role = _C.Role.MODEL
    has_script_state = False

    @staticmethod
    def is_state_dict(value: object) -> bool:
        if not isinstance(value, OrderedDict) or not value:
            return False
        return all(type(k) is str and isinstance(v, torch.Tensor) for k, v in value.items())

    def read(self) -> Any:
        return dict(self.target)

    def write(self, state: Any) -> None:
        with torch.no_grad():
            for key, value in state.items():
                if value is not self.target[key]:
                    self.target[key].copy_(value)


class ContainerAdapter(Adapter):
    """A dict, a list, a dataclass or another value that can be given new content."""

    generality = 3
    role = _C.Role.IN_PLACE

    @staticmethod
    def understands(value: object) -> bool:
        if isinstance(value, torch.utils.data.DataLoader):
            return False
        is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
        is_container = isinstance(value, dict | list | set | deque | np.ndarray)
        return is_container or (
            classes.is_plain(value) and not is_frozen and not isinstance(value, Enum)
        )

    def read(self) -> Any:
        is_dict = isinstance(self.target, dict) and not _has_attributes(self.target)
        return dict(self.target) if is_dict else self.target

    def note_start(self) -> None:
        self.known.fixed = False
        if isinstance(self.target, defaultdict) and self.target.default_factory is not None:
            self.known.admits(self.target.default_factory)
        super().note_start()

    def write(self, state: Any) -> None:
        if isinstance(self.target, np.ndarray):
            _copy_array(self.target, np.asarray(state))
        elif isinstance(self.target, dict) or type(state) is type(self.target):
            _refill(self.target, state, set())
        else:
            raise TypeError(f"it was saved from a {type(state).__name__}")


def _copy_array(live: Any, saved: Any) -> None:
    are_floats = saved.dtype.kind == live.dtype.kind == "f"
    if saved.shape != live.shape or not (are_floats or np.can_cast(saved.dtype, live.dtype)):
        raise ValueError(
            f"it is {saved.dtype} {list(saved.shape)} in the checkpoint, which does not fit "
            f"{live.dtype} {list(live.shape)}"
        )
    np.copyto(live, saved)


def _has_attributes(container: Any) -> bool:
    """Besides its items, which some classes of dict also show as attributes."""
    if type(container) in (dict, list) or not classes.is_plain(container):
        return False
    return any(
        not isinstance(container, dict) or name not in container
        for name in classes.fields_of(container)
    )


def _refill(live: Any, saved: Any, taken: set[int]) -> None:
    """Gives a container the saved content, keeping the containers that others may refer to."""
    taken.add(id(live))
    if isinstance(live, dict):
        entries = {key: _reuse(live.get(key), value, taken) for key, value in saved.items()}
        live.clear()
        for key, value in entries.items():
            live[key] = value
    elif isinstance(live, list | deque):
        known = [*live, *[None] * (len(saved) - len(live))]
        items = [_reuse(old, new, taken) for old, new in zip(known, saved, strict=False)]
        live.clear()
        live.extend(items)
    elif isinstance(live, set):
        live.clear()
        live.update(saved)
    is_container = isinstance(live, dict | list | deque | set)
    if not is_container or (type(live) is type(saved) and _has_attributes(saved)):
        old, new = classes.fields_of(live), classes.fields_of(saved)
        for name in () if is_container else old.keys() - new.keys():
            object.__delattr__(live, name)
        classes.set_fields(live, {k: _reuse(old.get(k), v, taken) for k, v in new.items()})


def _reuse(live: Any, saved: Any, taken: set[int]) -> Any:
    if live is saved or type(live) is not type(saved) or id(live) in taken:
        return saved
    if isinstance(live, np.ndarray):
        # C++ has filled the array's own memory, if it could.
        return live if live.__array_interface__ == saved.__array_interface__ else saved
    if type(live) in _SIMPLE or getattr(live, "maxlen", None) != getattr(saved, "maxlen", None):
        return saved
    if type(live) not in (dict, list) and not ContainerAdapter.understands(live):
        return saved
    _refill(live, saved, taken)
    return live
