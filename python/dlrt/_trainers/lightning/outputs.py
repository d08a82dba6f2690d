"""The lists in which a module gathers its steps' outputs for `on_train_epoch_end`."""

from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten


def _is_outputs(value: object) -> bool:
    leaves = tree_leaves(value) if type(value) is list else []
    are_plain = all(isinstance(leaf, torch.Tensor | float | int | str | None) for leaf in leaves)
    return are_plain and any(isinstance(leaf, torch.Tensor | float) for leaf in leaves)


class Outputs:
    """Those are its lists of tensors or floats that were empty or missing when training began."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._given = {
            name for name, value in vars(module).items() if type(value) is not list or value
        }

    def capture(self) -> dict[str, Any]:
        return {
            name: dict(
                items=tree_map_only(torch.Tensor, torch.Tensor.detach, value),
                on_device=[
                    isinstance(leaf, torch.Tensor) and not leaf.is_cpu
                    for leaf in tree_leaves(value)
                ],
            )
            for name, value in vars(self._module).items()
            if name not in self._given and _is_outputs(value)
        }

    def restore(self, saved: dict[str, Any]) -> None:
        for name, each in saved.items():
            leaves, structure = tree_flatten(each["items"])
            placed = zip(leaves, each["on_device"], strict=True)
            moved = [leaf.to(self._module.device) if moves else leaf for leaf, moves in placed]
            setattr(self._module, name, tree_unflatten(moved, structure))
