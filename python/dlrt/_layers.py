"""Single layers under mixed precision: keeping one in fp32, and finding the one that overflows."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from dlrt import _C
from dlrt._state.model import unwrapper

_Module = TypeVar("_Module", bound=nn.Module)
_LOWER = (torch.float16, torch.bfloat16)


def keep_fp32(module: _Module) -> _Module:
    """Makes a module compute in fp32 under autocast, for a layer that overflows in fp16.

    The module is changed in place, and the keys of its `state_dict()` stay the same. Call this
    before `torch.compile`.

    Args:
        module: The module. Its fp16 and bf16 inputs are converted to fp32.

    Returns:
        The same module.

    Raises:
        TypeError: If it is not a module, or has no `forward()`, like a `ModuleList`.
        ValueError: If it has fp16 or bf16 parameters.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"keep_fp32 takes an nn.Module, not a {type(module).__name__}")
    if type(module).forward is nn.Module.forward:
        raise TypeError(
            f"a {type(module).__name__} has no forward(), so keep_fp32 would have no effect. Pass "
            "each module in it instead."
        )
    for name, parameter in module.named_parameters():
        if parameter.dtype in _LOWER:
            raise ValueError(
                f"keep_fp32 needs fp32 parameters, but {name} is {parameter.dtype}. Call "
                "module.float() first."
            )
    # Unlike a closure, a partial follows the module into a copy or a pickle.
    module.forward = functools.partial(_in_fp32, module.forward)
    return module


def _in_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
    devices = [leaf.device.type for leaf in _tensors((args, kwargs)) if not leaf.is_cpu]
    with torch.autocast(devices[0] if devices else "cpu", enabled=False):
        return forward(*args, **kwargs)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in _LOWER else tensor


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_finite(tree: Any) -> bool:
    dense = (t for t in _tensors(tree) if t.is_floating_point() and t.layout is torch.strided)
    return all(tensor.isfinite().all() for tensor in dense)


class LayerWatch:
    """The Python side of `dlrt::LayerWatch`."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model = model
        self.undo = contextlib.ExitStack()
        self._first = ""

    def set(self, depth: _C.WatchDepth) -> None:
        self.undo.close()
        if depth == _C.WatchDepth.OFF or self._model is None:
            return
        if depth == _C.WatchDepth.UNCOMPILED:
            self.undo.enter_context(torch.compiler.set_stance("force_eager"))
        unwrap = unwrapper(self._model)
        for name, module in self._model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                label = f"{unwrap(name + '.')[:-1] or 'the model itself'} ({type(module).__name__})"
                hook = module.register_forward_hook(functools.partial(self._look, label))
                self.undo.callback(hook.remove)

    def take_first(self) -> str:
        first, self._first = self._first, ""
        return first

    def _look(self, label: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or self._first or self._model is None:
            return
        if (module.training or torch.is_grad_enabled()) and not _is_finite(output):
            self._first = label if _is_finite(inputs) else f"the input of {label}"

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is copied meanwhile gets hooks that do nothing."""
        return LayerWatch, ()
