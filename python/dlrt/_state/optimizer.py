"""Optimizers, with their state keyed by the parameters' names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from dlrt import _C
from dlrt._state.adapter import Adapter
from dlrt._state.model import unwrapper

_MEMBERS = ("params", "param_names")


class OptimizerAdapter(Adapter):
    role = _C.Role.OPTIMIZER

    def __init__(self, name: str, target: Optimizer, models: Mapping[str, torch.nn.Module]) -> None:
        super().__init__(name, target)
        self.models = sorted(models.items())
        # Only of torch's own classes is it known that nothing but step() changes their state.
        self.fenced = type(target).__module__.startswith("torch.optim.")

    @staticmethod
    def understands(optimizer: Optimizer) -> bool:
        """Whether its state_dict has the usual form, with parameters numbered in order."""
        if type(optimizer).state_dict is Optimizer.state_dict:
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
            unwrap = unwrapper(model)
            for key, parameter in model.named_parameters():
                known.setdefault(id(parameter), f"{prefix}.{unwrap(key)}")
        members = _members(self.target)
        return [known.pop(id(parameter), f"#{i}") for i, (_, parameter) in enumerate(members)]

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for _, parameter in _members(self.target)]

    def read(self) -> Any:
        packed = self.target.state_dict()
        names = self._names()
        moments = dict(packed["state"])
        return {
            "class": type(self.target).__name__,
            "parameters": {
                name: [group, *parameter.shape]
                for name, (group, parameter) in zip(names, _members(self.target), strict=True)
            },
            "param_groups": [
                {key: value for key, value in group.items() if key not in _MEMBERS}
                for group in packed["param_groups"]
            ],
            "state": {name: moments.pop(i) for i, name in enumerate(names) if i in moments},
            "shared": moments,  # What some optimizers keep under keys of their own.
            "extra": {k: v for k, v in packed.items() if k not in ("state", "param_groups")},
        }

    def write(self, state: Any) -> None:
        optimizer = self.target
        members = self.parameters()
        moments = {i: state["state"][n] for i, n in enumerate(self._names()) if n in state["state"]}
        groups, first = [], 0
        for live, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
            # torch searches "params" for each tensor, which a range makes quick.
            groups.append({**live, **saved, "params": range(first, first + len(live["params"]))})
            first += len(live["params"])

        # torch would cast each tensor to its parameter's type, and so lose bits: it is shown a
        # stand-in for any such tensor, and the real one is put in afterwards.
        withheld = []
        if type(optimizer).load_state_dict is Optimizer.load_state_dict:
            for i, entries in moments.items():
                for key, value in entries.items():
                    if _would_be_altered(key, value, members[i]):
                        withheld.append((members[i], key, value))
                        entries[key] = members[i].new_zeros(())
        optimizer.load_state_dict(
            {**state["extra"], "state": moments | state["shared"], "param_groups": groups}
        )
        for parameter, key, value in withheld:
            is_tensor = isinstance(value, torch.Tensor)
            optimizer.state[parameter][key] = value.to(parameter.device) if is_tensor else value
        # Else a scheduler that steps first after a resume warns that it came too early.
        optimizer._opt_called = True


def _members(optimizer: Optimizer) -> list[tuple[int, torch.Tensor]]:
    return [(i, p) for i, group in enumerate(optimizer.param_groups) for p in group["params"]]


def _would_be_altered(key: str, value: object, parameter: torch.Tensor) -> bool:
    if isinstance(value, torch.Tensor):
        return key != "step" and value.dtype != parameter.dtype
    return isinstance(value, str)
