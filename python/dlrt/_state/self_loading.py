"""Modules that do more to load a state than copy it into their tensors."""

from typing import Any

import torch
from torch import nn

from dlrt._state import tensors

_LOADERS = ("load_state_dict", "_load_from_state_dict")
_SAVERS = ("state_dict", "_save_to_state_dict")


class BeforeLoading:
    def __init__(self, call: Any) -> None:
        self._call = call

    def __call__(self, *_: object) -> None:
        self._call()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets a function that does nothing and needs no dlrt."""
        return getattr, ("", "format")


def _overrides(kind: type, methods: tuple[str, ...]) -> bool:
    return not all(getattr(kind, m).__module__.startswith("torch.nn.modules.") for m in methods)


def _hooks(module: nn.Module, *kinds: str) -> list[Any]:
    hooks = [getattr(h, "hook", h) for kind in kinds for h in getattr(module, kind).values()]
    return [hook for hook in hooks if not isinstance(hook, BeforeLoading)]


def _has_extra_state(kind: type[nn.Module]) -> bool:
    return kind.set_extra_state is not nn.Module.set_extra_state


def loads_by_copying(model: nn.Module) -> bool:
    """Whether `load_state_dict` would do no more than copy into what `state_dict` returned."""
    modules = list(model.modules())
    kinds = "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
    return not any(_hooks(module, *kinds) for module in modules) and not any(
        _has_extra_state(kind) or _overrides(kind, _LOADERS + _SAVERS)
        for kind in {type(module) for module in modules}
    )


def _is_4_bit(module: nn.Module) -> bool:
    """Whether it is a layer of bitsandbytes, which saves its scales and never loads them."""
    return any(
        kind.__name__ == "Params4bit" for kind in type(module._parameters.get("weight")).mro()
    )


def prefixes(model: nn.Module) -> list[str]:
    """The starts of the keys that some module's own code loads."""
    found = []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        # FSDP2's hooks only put the shards back in place.
        hooks = _hooks(module, "_load_state_dict_pre_hooks")
        is_hooked = any(".fsdp." not in (getattr(hook, "__module__", "") or "") for hook in hooks)
        if is_hooked or _overrides(type(module), _LOADERS) or _is_4_bit(module):
            found.append(prefix)
        elif _has_extra_state(type(module)):
            found.append(prefix + "_extra_state")
    return found


def unloaded_keys(model: nn.Module, state: dict[str, Any]) -> list[str]:
    """Keys that `state_dict` gives and `load_state_dict` would refuse."""
    tensors_of = model.named_parameters, model.named_buffers
    own = {key for named in tensors_of for key, _ in named(remove_duplicate=False)}
    if not (others := [key for key in state if key not in own]):
        return []
    loaded = tuple(prefixes(model))
    return [key for key in others if not key.startswith(loaded)]


def load(model: nn.Module, state: dict[str, Any], live: dict[str, Any]) -> None:
    """`load_state_dict`, and what that leaves undone. `live` is the model's `state_dict`."""
    for path, module in model.named_modules(remove_duplicate=False):
        if _is_4_bit(module):
            _load_scales(module, f"{path}.weight" if path else "weight", state)
    with torch.no_grad():
        for key in unloaded_keys(model, live):
            if isinstance(saved := state.pop(key, None), torch.Tensor):
                live[key].copy_(saved)
    if _overrides(type(model), ("load_state_dict",)):
        model.load_state_dict(state)
        return
    # A model's state_dict may leave out what does not train.
    missing, unexpected = model.load_state_dict(state, strict=False)
    if refused := [*unexpected, *(key for key in missing if key in live)]:
        raise ValueError(f"the model's load_state_dict() did not load {', '.join(refused[:4])}")


def _load_scales(module: Any, key: str, state: dict[str, Any]) -> None:
    from bitsandbytes.functional import QuantState  # The model has imported it.

    scales = {name: state.pop(name) for name in list(state) if name.startswith(key + ".")}
    if not scales:
        return
    weight = module.weight
    if weight.quant_state is None:
        weight.requires_grad_(False).data = state[key].to(weight.device)
        weight.bnb_quantized = True
    restored = QuantState.from_dict(scales, weight.device)
    if weight.quant_state is not None and restored.shape != weight.quant_state.shape:
        raise ValueError(
            f"{key} had the shape {list(restored.shape)} before it was quantized, which does not "
            "match this model"
        )
    module.quant_state = weight.quant_state = restored


def first_lost_key(model: nn.Module) -> str | None:
    """A key that is a copy of something which no loader puts back."""
    first, second = model.state_dict(), model.state_dict()
    for key in unloaded_keys(model, first):
        if isinstance(first[key], torch.Tensor) and not tensors.is_same_memory(
            first[key], second[key]
        ):
            return key
    return None
