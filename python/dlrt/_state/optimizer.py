"""Optimizers, with their state keyed by the parameters' names."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._state import shards, tree
from dlrt._state.adapter import Adapter
from dlrt._state.group_options import GroupOptions
from dlrt._state.groups import regroup
from dlrt._state.model import named_parameters

_LAZY = [-1]
_GROWN = "dlrt.members"


class OptimizerAdapter(Adapter):
    role = _C.Role.OPTIMIZER

    def __init__(self, name: str, target: Any, others: Mapping[str, Any]) -> None:
        super().__init__(name, target, others)
        self.models = sorted((k, v) for k, v in others.items() if isinstance(v, torch.nn.Module))
        self._start_sizes: list[int] = []
        self._options = GroupOptions(target)
        self._regrouped: list[list[torch.Tensor]] | None = None
        """The groups of the checkpoint that is being loaded, if the run had changed them."""
        if _is_zero(target) and target._overlap_with_ddp:
            raise CheckpointError(
                f"cannot save {name}: ZeRO's overlap_with_ddp=True is not supported. Turn it off."
            )
        self._last_names: dict[torch.Tensor, str] = {}
        # Only of torch's own classes is it known that nothing but step() changes their state.
        self.fenced = type(self._holder).__module__.startswith("torch.optim.")

    @property
    def _holder(self) -> Any:
        """What has the state. Under ZeRO, that is an optimizer of this rank's parameters."""
        return self.target.optim if _is_zero(self.target) else self.target

    @staticmethod
    def understands(optimizer: Any) -> bool:
        """An optimizer whose state_dict has the usual form, with parameters numbered in order."""
        if not isinstance(optimizer, Optimizer):
            return False
        if type(optimizer).state_dict is Optimizer.state_dict or _is_zero(optimizer):
            return True
        state = optimizer.state_dict()
        if not isinstance(state, dict) or state.keys() != {"state", "param_groups"}:
            return False
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        return numbers == list(range(len(_members(optimizer))))

    def _names(self) -> list[str]:
        """A name for each parameter, in the optimizer's order. One in no model has its position."""
        known: dict[int, str] = {}
        for prefix, model in self.models:
            for key, parameter in named_parameters(model):
                known.setdefault(id(parameter), f"{prefix}.{key}")
        members = self.parameters()
        found = {each: known[id(each)] for each in members if id(each) in known}
        # load_state_dict(assign=True) gives a model new parameters, and leaves these behind.
        taken = set(found.values())
        self._last_names = {p: n for p, n in self._last_names.items() if n not in taken} | found
        names = dict(self._last_names)
        return [names.pop(each, f"#{i}") for i, each in enumerate(members)]

    def _held(self, names: list[str]) -> dict[str, torch.Tensor]:
        """The holder's parameters, in its order."""
        if not _is_zero(self.target):
            return dict(zip(names, self.parameters(), strict=True))
        by_id = dict(zip(map(id, self.parameters()), names, strict=True))
        return {by_id[id(parameter)]: parameter for _, parameter in _members(self._holder)}

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for _, parameter in _members(self.target)]

    def read(self) -> Any:
        """Those fields of an `OptimizerTree` that hold the optimizer's own values."""
        return self._content(self._names())

    def _content(self, names: list[str]) -> dict[str, Any]:
        packed = self._holder.state_dict()
        moments = dict(packed["state"])
        # A scheduler changes ZeRO's own groups, which reach the holder's at the next step.
        groups = self.target.param_groups if _is_zero(self.target) else packed["param_groups"]
        return dict(
            param_groups=self._options.read(groups),
            state={n: moments.pop(i) for i, n in enumerate(self._held(names)) if i in moments},
            shared=moments,
            extra={k: v for k, v in packed.items() if k not in ("state", "param_groups")},
        )

    def get(self) -> _C.OptimizerTree:
        names, made = self._names(), _C.OptimizerTree()
        made.class_name = type(self._holder).__name__
        made.parameters = [
            (name, group, _shape(parameter))
            for name, (group, parameter) in zip(names, _members(self.target), strict=True)
        ]
        made.is_partitioned = _is_zero(self.target)
        for field, value in tree.encode(self._content(names), self.name, self.known).items():
            setattr(made, field, value)
        return made

    def _sizes(self) -> list[int]:
        return [len(group["params"]) for group in self.target.param_groups]

    def note_start(self) -> None:
        self._options = GroupOptions(self.target)
        super().note_start()
        self._start_sizes = self._sizes()

    def settings(self) -> Any:
        groups = zip(self._options.read(self.target.param_groups), self._start_sizes, strict=False)
        settings = [options | {f"dlrt.size-{size}": None} for options, size in groups]
        states = getattr(self._holder, "state", {}).values()
        counts = (each.get("step", 1) for each in states if isinstance(each, dict) and each)
        if settings and any(itertools.islice(counts, 1)):
            settings[0]["dlrt.trained"] = None
        return tree.encode(settings, self.name, self.known)

    def get_script_state(self) -> Any:
        groups = self._options.read(self.target.param_groups)
        if (sizes := self._sizes()) != self._start_sizes:
            names = iter(self._names())
            for options, size in zip(groups, sizes, strict=True):
                options[_GROWN] = [next(names) for _ in range(size)]
        return tree.encode(groups, self.name, self.known)

    def set_script_state(self, encoded: Any) -> None:
        groups = tree.decode(encoded, self.known, self.target.param_groups)
        names = [options.pop(_GROWN, []) for options in groups]
        if any(names) and (members := self._members_named(names)):
            regroup(self.target, members)
        for group, options in zip(self.target.param_groups, groups, strict=False):
            moves_counts = any(options.get(k) and not group.get(k) for k in ("fused", "capturable"))
            for parameter in group["params"] if moves_counts else ():
                if isinstance(
                    count := self._holder.state.get(parameter, {}).get("step"), torch.Tensor
                ):
                    self._holder.state[parameter]["step"] = count.to(
                        parameter.device, torch.float32
                    )
        self._options.write(self.target.param_groups, groups)

    def _members_named(self, groups: list[list[str]]) -> list[list[torch.Tensor]] | None:
        found = {f"{k}.{key}": p for k, model in self.models for key, p in named_parameters(model)}
        found |= dict(zip(self._names(), self.parameters(), strict=True))
        if _is_zero(self.target) or any(name not in found for group in groups for name in group):
            return None
        return [[found[name] for name in group] for group in groups]

    def outline_for(self, saved: Any, saved_settings: Any) -> Any:
        """With the groups that the run had by then, if it began with those of this script."""
        outline, self._regrouped = self.outline(), None
        if (stored := _C.OptimizerTree.of(saved)) is None:
            return outline
        places, own = stored.parameters, outline.parameters
        sizes = [
            [key for key in each if key.startswith("dlrt.size-")] for each in saved_settings or ()
        ]
        began_alike = sizes == [[f"dlrt.size-{size}"] for size in self._start_sizes]
        names = [[n for n, at, _ in places if at == i] for i in range(len(stored.param_groups))]
        if began_alike and list(map(len, names)) != self._sizes():
            self._regrouped = self._members_named(names)
        if self._regrouped is not None:
            members = [(i, p) for i, group in enumerate(self._regrouped) for p in group]
            named = dict(zip((name for group in names for name in group), members, strict=True))
            own = [(name, i, _shape(p)) for name, (i, p) in named.items()]
            outline.param_groups = [{} for _ in names]
            if self._is_split():
                outline.hold(self._cuts({name: p for name, (_, p) in named.items()}))
        # A lazy parameter will take whatever shape its model is given.
        shapes = {name: shape for name, _, shape in places}
        outline.parameters = [
            (name, i, shapes.get(name, shape) if _LAZY in (shape, shapes.get(name)) else shape)
            for name, i, shape in own
        ]
        return outline

    def _is_split(self) -> bool:
        return _is_zero(self.target) or any(map(shards.is_sharded, self.parameters()))

    def _cuts(self, held: dict[str, torch.Tensor]) -> Any:
        """Only how they are cut counts, and not what kind of tensor each shard is."""
        return {n: shards.outline(p) if shards.is_sharded(p) else None for n, p in held.items()}

    def outline(self) -> _C.OptimizerTree:
        outline = self.get()
        outline.is_partitioned = False
        if self._is_split():
            outline.hold(self._cuts(self._held(self._names())))
        return outline

    def decoded(self, encoded: Any) -> Any:
        is_plain = type(self._holder).__module__.startswith("torch.optim.")
        live = dict(param_groups=self.target.param_groups) if is_plain else self.read()
        return tree.decode(encoded, self.known, live)

    def write(self, state: Any) -> None:
        if self._regrouped is not None:
            regroup(self.target, self._regrouped)
            self._regrouped = None
        optimizer = self._holder
        held = self._held(self._names())
        members = list(held.values())
        moments = {i: state["state"][n] for i, n in enumerate(held) if n in state["state"]}
        groups, first = [], 0
        for live, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
            # torch searches "params" for each tensor, which a range makes quick.
            groups.append({**live, **saved, "params": range(first, first + len(live["params"]))})
            first += len(live["params"])

        # torch would cast each tensor to its parameter's type, and so lose bits: it is shown a
        # stand-in for any such tensor, and the real one is put in afterwards.
        withheld = []
        casts = type(optimizer).load_state_dict is Optimizer.load_state_dict
        for i, entries in moments.items():
            for key, value in entries.items():
                if shards.is_sharded(members[i]) and type(value) is torch.Tensor and value.dim():
                    value = entries[key] = shards.replicated_beside(value, members[i])
                if casts and _would_be_altered(key, value, members[i]):
                    withheld.append((members[i], key, value))
                    entries[key] = members[i].new_zeros(())
        held_groups = optimizer.param_groups
        optimizer.load_state_dict(
            {**state["extra"], "state": moments | state["shared"], "param_groups": groups}
        )
        if casts and optimizer.param_groups is not held_groups:  # The script may refer to them.
            for own, loaded in zip(held_groups, optimizer.param_groups, strict=True):
                own.update(loaded, params=own["params"])
            optimizer.param_groups = held_groups
        for parameter, key, value in withheld:
            is_tensor = isinstance(value, torch.Tensor)
            optimizer.state[parameter][key] = value.to(parameter.device) if is_tensor else value
        if _is_zero(self.target):
            self.target._sync_param_groups(optimizer.param_groups, self.target.param_groups)
        self._options.write(self.target.param_groups, self.target.param_groups)
        # Else a scheduler that steps first after a resume warns that it came too early.
        self.target._opt_called = True


def _is_zero(optimizer: object) -> bool:
    """By a method, since importing ZeroRedundancyOptimizer takes a second."""
    return hasattr(optimizer, "_partition_parameters")


def _shape(parameter: torch.Tensor) -> list[int]:
    return _LAZY if torch.nn.parameter.is_lazy(parameter) else list(parameter.shape)


def _members(optimizer: Optimizer) -> list[tuple[int, torch.Tensor]]:
    return [(i, p) for i, group in enumerate(optimizer.param_groups) for p in group["params"]]


def _would_be_altered(key: str, value: object, parameter: torch.Tensor) -> bool:
    if isinstance(value, torch.Tensor):
        return key != "step" and value.dtype != parameter.dtype
    return isinstance(value, str)
