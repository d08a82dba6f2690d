"""Modules, under keys that are the same whether or not they are wrapped."""

import sys
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._log import logger
from dlrt._state import metrics, self_loading, shards, tensors, tree
from dlrt._state.adapter import Adapter
from dlrt._world import rank_and_size


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    # By name, since importing torch.compile's machinery takes seconds.
    return "_orig_mod" if type(module).__name__ == "OptimizedModule" else None


def unwrapper(model: nn.Module) -> Callable[[str], str]:
    """A function that takes DDP's and torch.compile's parts out of one of the model's keys."""
    cuts = [
        (f"{path}." if path else "", f"{child}.")
        for path, module in model.named_modules(remove_duplicate=False)
        if (child := _wrapped_child(module))
    ]

    def unwrap(key: str) -> str:
        for prefix, part in reversed(cuts):  # Innermost first, so that outer prefixes still match.
            if key.startswith(prefix + part):
                key = prefix + key[len(prefix + part) :]
        return key

    return unwrap if cuts else str


def _in_state_dict(name: str) -> str:
    """torch leaves the wrapper of activation checkpointing out of a state_dict's keys."""
    return name.replace("_checkpoint_wrapped_module.", "")


def named_parameters(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Under their unwrapped names, and as an optimizer knows them."""
    # After a forward pass with no backward one, FSDP's modules show whole copies instead.
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
    unwrap = unwrapper(model)
    return [(unwrap(name), parameter) for name, parameter in model.named_parameters()]


def call_before_loading(model: nn.Module, call: Callable[[], None]) -> list[Any]:
    """Hooks `load_state_dict` on each module that has parameters. Returns the hooks' handles."""
    modules = [module for module in model.modules() if module._parameters]
    register = nn.Module.register_load_state_dict_pre_hook
    return [register(module, self_loading.BeforeLoading(call)) for module in modules]  # type: ignore[no-untyped-call]


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    """None for a lazy tensor, and for what is no tensor."""
    is_lazy = torch.nn.parameter.is_lazy
    return {
        key: list(value.shape) if isinstance(value, torch.Tensor) and not is_lazy(value) else None
        for key, value in state.items()
    }


class ModelAdapter(Adapter):
    generality = 1  # A metric is a module too.
    role = _C.Role.MODEL

    def __init__(self, name: str, target: Any, others: Mapping[str, Any]) -> None:
        super().__init__(name, target, others)
        self._start_shapes: dict[str, Any] = {}
        self._start_flags: list[tuple[str, torch.Tensor, bool]] = []
        self._start_prefixes: tuple[str, ...] = ()
        self._has_metrics = False
        self._began_alike = False
        """Whether the job that saved began with this model, so that the run made any difference."""

    @staticmethod
    def understands(value: Any) -> bool:
        return isinstance(value, nn.Module)

    def note_start(self) -> None:
        super().note_start()
        self._start_shapes = _shapes(self.read())
        self._start_flags = [(k, p, p.requires_grad) for k, p in named_parameters(self.target)]
        self._start_prefixes = tuple(self._loaders_prefixes())
        self._has_metrics = bool(metrics.metrics_in(self.target))
        if not self._start_shapes and not self._has_metrics and not self._buffer_slots():
            self.refuse_as_empty("register what changes as a persistent buffer")
        if key := self_loading.first_lost_key(self.target):
            raise CheckpointError(
                f"cannot save {self.name}: its state_dict() has {key}, which load_state_dict() "
                "does not accept. Give that module a _load_from_state_dict, or use "
                "get_extra_state."
            )

    def check_restorable(self) -> None:
        now, slots = _shapes(self.read()), self._buffer_slots()
        for key in now.keys() | self._start_shapes.keys():
            is_same = now.get(key, "none") == self._start_shapes.get(key, "none")
            if not is_same and key not in slots and not key.startswith(self._start_prefixes):
                raise CheckpointError(
                    f"cannot save {self.name}: {key} has been added, removed or resized since the "
                    "job started, so the checkpoint would not match a resumed job's model. Make "
                    "that change before restore()."
                )

    def settings(self) -> Any:
        return {f"dlrt.shapes-{zlib.crc32(repr(self._start_shapes).encode())}": None}

    def outline_for(self, saved: Any, saved_settings: Any) -> Any:
        self._began_alike = saved_settings == self.settings()
        return self.outline()

    def _loaders_prefixes(self) -> list[str]:
        return list(map(unwrapper(self.target), self_loading.prefixes(self.target)))

    def _buffer_slots(self) -> dict[str, tuple[nn.Module, str]]:
        """The persistent buffers' places, of those that are still None too."""
        unwrap = unwrapper(self.target)
        return {
            unwrap(f"{path}.{name}" if path else name): (module, name)
            for path, module in self.target.named_modules(remove_duplicate=False)
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        }

    def self_loading_prefixes(self) -> list[str]:
        return [*self._loaders_prefixes(), *(self._buffer_slots() if self._began_alike else ())]

    def read(self) -> Any:
        unwrap = unwrapper(self.target)
        return {unwrap(key): value for key, value in self.target.state_dict().items()}

    def decoded(self, encoded: Any) -> Any:
        is_flat = all(isinstance(value, torch.Tensor) for value in encoded.values())
        return encoded if is_flat else super().decoded(encoded)

    def write(self, state: Any) -> None:
        unwrap = unwrapper(self.target)
        live = self.target.state_dict()
        is_filled = len(live) == len(state) and all(
            tensors.is_same_memory(value, state.get(unwrap(key))) for key, value in live.items()
        )
        # load_state_dict takes time in proportion to children times keys.
        if is_filled and self_loading.loads_by_copying(self.target):
            return
        if self._began_alike:
            self._resize_buffers(state)
        places = {unwrap(f"{path}."): f"{path}." for path, _ in self.target.named_modules() if path}
        keys = {unwrap(key): key for key in live}

        def wrapped(key: str) -> str:
            start = max(filter(key.startswith, places), key=len, default="")
            return places.get(start, "") + key[len(start) :]

        offered: Any = OrderedDict((keys.get(k) or wrapped(k), v) for k, v in state.items())
        offered._metadata = getattr(live, "_metadata", None)  # The version of each module's layout.
        self_loading.load(self.target, offered, live)

    def _resize_buffers(self, state: dict[str, Any]) -> None:
        """Gives a buffer that the run has made, grown or dropped its saved form."""
        loaded = tuple(self._loaders_prefixes())
        for key, (module, name) in self._buffer_slots().items():
            own, saved = module._buffers[name], state.get(key)
            if key.startswith(loaded) or _shapes({key: own}) == _shapes({key: saved}):
                continue
            beside: Any = own if own is not None else next(self.target.parameters(), saved)
            module._buffers[name] = None if saved is None else saved.to(beside.device)

    def get_script_state(self) -> Any:
        state: dict[str, Any] = {}
        if flags := {k: not was for k, p, was in self._start_flags if p.requires_grad != was}:
            state["requires_grad"] = flags
        if self._has_metrics:
            state["metrics"] = metrics.get_states(self.target)
        return tree.encode(state, self.name)

    def set_script_state(self, encoded: Any) -> None:
        state = tree.decode(encoded)
        flags = state.get("requires_grad", {})
        flipped = [
            (k, p) for k, p, was in self._start_flags if p.requires_grad != flags.get(k, was)
        ]
        for _, parameter in flipped:
            parameter.requires_grad = not parameter.requires_grad
        if flipped and rank_and_size()[0] == 0:
            said = (
                "%d parameter(s) of %s, such as %s, are frozen or unfrozen to match the checkpoint"
            )
            logger.info(said, len(flipped), self.name, flipped[0][0])
        if "metrics" in state:
            metrics.set_states(self.target, state["metrics"])

    def per_rank_keys(self) -> list[str]:
        keys = [key for key, _ in self.buffers()]
        if self._has_metrics:
            keys += ["metrics", *map(unwrapper(self.target), metrics.get_states(self.target))]
        return keys

    def buffers(self) -> list[tuple[str, torch.Tensor]]:
        unwrap = unwrapper(self.target)
        named = self.target.named_buffers(remove_duplicate=False)
        return [(_in_state_dict(unwrap(key)), shards.local(buffer)) for key, buffer in named]

    def weights(self) -> list[tuple[str, torch.Tensor]]:
        named = named_parameters(self.target)
        trained = ((_in_state_dict(key), each) for key, each in named if each.requires_grad)
        return [part for key, tensor in trained for part in tensors.plain_parts(key, tensor)]

    def parameters(self) -> list[torch.Tensor]:
        return [tensor for _, tensor in named_parameters(self.target) if tensor.requires_grad]
