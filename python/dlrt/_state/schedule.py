"""Learning-rate schedulers, which follow a changed setting from where the run is."""

import contextlib
import functools
import inspect
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dlrt._errors import CheckpointError
from dlrt._state import classes, tree
from dlrt._state.adapter import Adapter, ObjectAdapter

_BASES = ("initial_lr", "max_lr", "min_lr")
"""What a scheduler keeps in its optimizer's groups."""
_FUNCTIONS = "lr_lambda_places"


def _held_by(scheduler: Any) -> Iterator[Any]:
    """Itself, and all the schedulers inside it."""
    yield scheduler
    for value in vars(scheduler).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, LRScheduler):
                yield from _held_by(item)


def _counters(scheduler: Any) -> list[Any]:
    """The schedulers whose `last_epoch` together say how often this one has been stepped."""
    held = [value for value in vars(scheduler).values() if isinstance(value, LRScheduler)]
    own = [scheduler] if hasattr(scheduler, "last_epoch") else []
    inner = held or ([] if own else getattr(scheduler, "_schedulers", [])[:1])
    return own + [each for value in inner for each in _counters(value)]


def _numbers_in(function: Any) -> dict[str, Any]:
    """What a function such as those of transformers' schedules has been given."""
    if isinstance(function, functools.partial):
        given = {f"argument {i}": each for i, each in enumerate(function.args)} | function.keywords
    elif inspect.isfunction(function):
        code, given = function.__code__, {}
        names = [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]
        held = {name: function.__globals__.get(name) for name in code.co_names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                held[name] = cell.cell_contents
        for name, value in held.items():
            # Such as args.steps, or config["steps"].
            is_object = classes.has_fields(value) and not inspect.ismodule(value)
            fields = (
                value if isinstance(value, dict) else classes.fields_of(value) if is_object else {}
            )
            given |= {name: value} | {each: fields[each] for each in names if each in fields}
    else:
        return {}
    return {name: value for name, value in given.items() if type(value) in (int, float)}


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"] or 0) for group in optimizer.param_groups]


def _set_rates(optimizer: Optimizer, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def _with_tails(replayed: Any, saved: Any) -> Any:
    """Gives lists such as `base_lrs` back their entries for groups that were added in mid-run."""
    if type(replayed) is dict and type(saved) is dict:
        return {key: _with_tails(value, saved.get(key)) for key, value in replayed.items()}
    if type(replayed) is list and type(saved) is list:
        return [
            *map(_with_tails, replayed, saved),
            *(saved[len(replayed) :] or replayed[len(saved) :]),
        ]
    return replayed


class SchedulerAdapter(ObjectAdapter):
    generality = 1

    def __init__(self, name: str, target: Any, others: Mapping[str, Any]) -> None:
        super().__init__(name, target, others)
        self._peers: list[SchedulerAdapter] = []
        self._start_functions: list[Any] = []
        self._start_settings: Any = None
        self._saved_settings: Any = None
        """Those of the job that saved, from its loading on."""
        self._is_loaded = False
        self._is_changed: bool | None = None

    @staticmethod
    def understands(value: Any) -> bool:
        if isinstance(value, Optimizer) or not ObjectAdapter.understands(value):
            return False
        name = f"{type(value).__module__}.{type(value).__name__}".lower()
        is_named_so = isinstance(value, LRScheduler) or "schedul" in name or "warmup" in name
        return is_named_so and isinstance(getattr(value, "optimizer", None), Optimizer)

    def note_peers(self, adapters: list[Adapter]) -> None:
        self._peers = [each for each in adapters if isinstance(each, SchedulerAdapter)]

    def note_start(self) -> None:
        self._start_functions = list(getattr(self.target, "lr_lambdas", ()))
        super().note_start()
        self._start_settings = tree.copied(self.settings())

    def read(self) -> Any:
        state = super().read()
        functions = getattr(self.target, "lr_lambdas", ())
        if len(functions) <= len(self._start_functions):
            return state
        # A group that was added in mid-run may have been given one of the first groups' functions.
        known = {id(each): place for place, each in enumerate(self._start_functions)}
        return {**state, _FUNCTIONS: [known.get(id(each)) for each in functions]}

    def write(self, state: Any) -> None:
        places = state.pop(_FUNCTIONS, []) if isinstance(state, dict) else []
        if len(places) > len(getattr(self.target, "lr_lambdas", places)):
            if None in places:
                raise ValueError(
                    "the checkpoint has a parameter group that was added during training with its "
                    "own lr_lambda. Add that group and its function before restore()."
                )
            self.target.lr_lambdas = [self._start_functions[place] for place in places]
        super().write(state)

    def outline_for(self, saved: Any, saved_settings: Any) -> Any:
        self._saved_settings, self._is_loaded = saved_settings, True
        return self.outline()

    def settings(self) -> Any:
        if type(settings := self.get()) is not dict:
            return None
        groups = self.target.optimizer.param_groups
        settings["dlrt.class"] = type(self.target).__name__
        settings["dlrt.rates"] = _rates(self.target.optimizer)
        settings["dlrt.bases"] = [
            [float(each.get(key, each["lr"]) or 0) for key in _BASES] for each in groups
        ]
        for scheduler in _held_by(self.target):
            numbers: dict[str, Any] = {}
            for function in getattr(scheduler, "lr_lambdas", ()):
                numbers |= _numbers_in(function)
            if isinstance(milestones := getattr(scheduler, "milestones", None), Counter):
                numbers["milestones"] = str(sorted(milestones.elements()))
            for name, number in numbers.items():
                settings.setdefault(f"dlrt.{name}", []).append(tree.encode(number, name))
        return settings

    def _can_replay(self) -> bool:
        """Whether its rates depend on nothing but the number of its steps."""
        return (
            self._start_settings is not None
            and bool(_counters(self.target))
            and all(
                isinstance(each, LRScheduler)
                and "metrics" not in inspect.signature(each.step).parameters
                for each in _held_by(self.target)
            )
        )

    def reschedule(self, has_new_settings: bool) -> None:
        """The last of an optimizer's schedulers to be told acts for them all."""
        optimizer = self.target.optimizer
        alike = [p for p in self._peers if p.target.optimizer is optimizer and p._is_loaded]
        self._is_changed = has_new_settings
        if any(peer._is_changed is None for peer in alike):
            return
        replayed = [peer for peer in alike if peer._can_replay()]
        is_changed = any(peer._is_changed for peer in replayed)
        for peer in alike:
            peer._is_changed = None
        if is_changed:
            _follow_new_settings(optimizer, replayed)

    def _counts(self) -> list[float]:
        return [each.last_epoch for each in _counters(self.target)]

    def _step_until(self, counts: list[float]) -> None:
        counters = list(zip(_counters(self.target), counts, strict=True))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of steps with no update between them.
                for _ in range(int(sum(counts)) + len(counts)):
                    if all(each.last_epoch >= count for each, count in counters):
                        break
                    self.target.step()
        except Exception as error:
            raise CheckpointError(
                f'the new settings of "{self.name}" cannot be applied, because the scheduler '
                f"fails before it reaches the checkpoint's step {counts[0]}: {error}"
            ) from error


def _replay(
    optimizer: Optimizer, settings: dict[SchedulerAdapter, Any], counts: Any
) -> list[float]:
    """Steps schedules from their start, since torch's build each rate on the last."""
    first, groups = next(iter(settings.values())), list(optimizer.param_groups)
    rates = first["dlrt.rates"]
    for group, bases in zip(groups, first["dlrt.bases"], strict=False):
        named = zip(_BASES, bases, strict=True)
        group.update((key, base) for key, base in named if type(group.get(key)) is float)
    del optimizer.param_groups[len(rates) :]
    try:
        for peer, given in settings.items():
            peer.set(
                tree.copied({k: v for k, v in given.items() if not str(k).startswith("dlrt.")})
            )
        _set_rates(optimizer, rates)
        for peer in sorted(settings, key=counts.get):
            peer._step_until(counts[peer])
        return _rates(optimizer)
    finally:
        optimizer.param_groups[:] = groups


def _function_numbers(settings: Any) -> dict[str, Any]:
    told = ("dlrt.rates", "dlrt.bases", "dlrt.milestones")
    return {k: v for k, v in settings.items() if str(k).startswith("dlrt.") and k not in told}


def _follow_new_settings(optimizer: Optimizer, peers: list[SchedulerAdapter]) -> None:
    """Gives the rates that the new settings give here, times what else the run has done to them.

    The manager has already scaled the loaded rates by any change of their bases.
    """
    loaded, counts = _rates(optimizer), {peer: peer._counts() for peer in peers}
    states = {peer: tree.copied(peer.get()) for peer in peers}
    old = {peer: peer._saved_settings for peer in peers}
    new = {peer: peer._start_settings for peer in peers}
    expected: list[float] = []
    # The functions that the old script gave a schedule are gone.
    if all(old[p] and _function_numbers(old[p]) == _function_numbers(new[p]) for p in peers):
        with contextlib.suppress(CheckpointError, KeyError):
            bases = zip(old[peers[0]]["dlrt.bases"], new[peers[0]]["dlrt.bases"], strict=False)
            pairs = zip(_replay(optimizer, old, counts), bases, strict=False)
            expected = [rate * (now[0] / was[0] if was[0] else 1) for rate, (was, now) in pairs]
    rates = _replay(optimizer, new, counts)
    if len(rates) < len(loaded):
        for peer in peers:
            peer.set(_with_tails(peer.get(), states[peer]))
    with getattr(peers[0].target, "lifted", contextlib.nullcontext)():
        full = _rates(optimizer)
        for i, due in enumerate(expected[: len(rates)]):
            if due and not math.isclose(due, loaded[i], rel_tol=1e-6, abs_tol=1e-15):
                is_same = due == rates[i] == full[i]
                full[i] = loaded[i] if is_same else full[i] * loaded[i] / due
        # A group that was added in mid-run keeps its proportion to the first.
        for i in range(len(rates), len(loaded)):
            own = [float(optimizer.param_groups[at].get("initial_lr", 0)) for at in (0, i)]
            share = loaded[i] / loaded[0] if loaded[0] else own[1] / own[0] if all(own) else 1
            full[i] = full[0] * share
        _set_rates(optimizer, full)
