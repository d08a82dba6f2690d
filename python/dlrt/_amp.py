import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dlrt import _C
from dlrt._checks import as_float, as_int
from dlrt._layers import LayerWatch
from dlrt._parallel import offloaded_from, parallelism
from dlrt._scaler import GradScaler, optimizer_ref
from dlrt._state import shards
from dlrt._state.adapter import Native
from dlrt._state.model import named_parameters
from dlrt._tuning.memory import explain

_STATISTICS = ("running_mean", "running_var")


class _Autocast(torch.autocast):
    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if error is not None:
            explain(error)
        return super().__exit__(kind, error, traceback)


class MixedPrecision(Native):
    """The part of a training step from the loss to the update.

    It scales, accumulates, unscales, clips, steps, and advances a per-step `scheduler`. A list of
    optimizers steps together or not at all. An update whose gradients are not finite is skipped;
    on a GPU in bf16 or fp32 that takes a fused optimizer, and with any other it is an error.
    """

    _native: _C.MixedPrecision

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        dtype: torch.dtype | None = None,
        scheduler: Any = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        track_norm: bool = False,
    ) -> None:
        optimizers, schedulers = _listed(optimizer), _listed(scheduler)
        if not isinstance(model, nn.Module) or not all(
            hasattr(each, "param_groups") for each in optimizers
        ):
            raise TypeError(
                "MixedPrecision takes an nn.Module as its first argument, and an optimizer or a "
                "list of optimizers as its second"
            )
        if not isinstance(dtype, torch.dtype | None):
            raise TypeError(f"dtype must be a torch.dtype such as torch.bfloat16, not {dtype!r}")
        if any(isinstance(s, torch.optim.lr_scheduler.ReduceLROnPlateau) for s in schedulers):
            raise ValueError(
                "ReduceLROnPlateau needs a metric, so MixedPrecision cannot step it. Leave it out "
                "of scheduler=, and step it yourself after evaluating."
            )
        norms = [m for m in model.modules() if getattr(m, "running_var", None) is not None]

        def advance() -> None:
            for each in schedulers:
                each.step()

        def statistics() -> list[Any]:
            found = (getattr(norm, name, None) for norm in norms for name in _STATISTICS)
            return [shards.local(each) for each in found if isinstance(each, torch.Tensor)]

        offloaded = offloaded_from(model)
        devices = {offloaded} if offloaded else {each.device for each in model.parameters()}
        layers = LayerWatch(model)
        weakref.finalize(self, layers.undo.close)  # A watch may have turned torch.compile off.
        self._native = _C.MixedPrecision(
            [optimizer_ref(each) for each in optimizers],
            dtype,
            all(map(_has_native_bf16, devices)),
            as_int("accumulate", accumulate),
            as_float("clip_norm", clip_norm),
            advance if schedulers else None,
            functools.partial(named_parameters, model),
            statistics if norms else None,
            parallelism(model),
            bool(track_norm),
            layers.set,
            layers.take_first,
        )
        self._device_type = self._native.device().type
        self._dtype = self._native.dtype()
        self._uncompiled = torch.compiler.disable(_call)  # type: ignore[no-untyped-call]

    @property
    def dtype(self) -> torch.dtype:
        """What the forward pass computes in."""
        return self._dtype

    @property
    def scaler(self) -> GradScaler:
        """The loss scaler, which is enabled only in fp16."""
        scaler = GradScaler.__new__(GradScaler)
        scaler._native = self._native.scaler()
        return scaler

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last window's gradient norm before clipping; it needs `clip_norm` or `track_norm`."""
        return self._native.grad_norm()

    @property
    def skipped_steps(self) -> int:
        """The updates of the whole run that were skipped. It may wait for the device."""
        return self._native.skipped_steps()

    def autocast(self) -> torch.autocast:
        """The context for the forward pass and the loss."""
        if torch.compiler.is_compiling():
            kind = torch.autocast
        else:
            kind = _Autocast
            self._native.before_forward()
        if self._dtype is torch.float32:
            return kind(self._device_type, enabled=False)
        return kind(self._device_type, self._dtype)

    def backward(self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None) -> bool:
        """Adds a micro-batch to the window, and returns True if that ended it.

        `loss` is the micro-batch's mean. The update uses the mean of the window's losses, each
        weighted by its `weight`, such as its number of tokens, over all ranks.
        """
        if torch.compiler.is_compiling():
            return bool(self._uncompiled(self.backward, loss, weight=weight))
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"the loss must be a tensor, not a {type(loss).__name__}")
        if weight is not None and not isinstance(weight, torch.Tensor):
            weight = torch.tensor(as_float("weight", weight), dtype=torch.float64, device="cpu")
        try:
            return self._native.backward(loss, weight)
        except torch.OutOfMemoryError as error:
            explain(error)
            raise

    def flush(self) -> bool:
        """Ends the window early. Returns False if it was empty."""
        return bool(self._uncompiled(self._native.flush))


def _call(function: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    return function(*args, **kwargs)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, Sequence) else [value]


def _has_native_bf16(device: torch.device) -> bool:
    # torch.cuda.is_bf16_supported() also counts emulation, as on a T4 or a V100.
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8
