import functools
import random
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from dlrt import _C
from dlrt._checks import as_float, as_int
from dlrt._layers import LayerWatch
from dlrt._loader import DataLoader
from dlrt._parallel import offloaded_from, parallelism, take_over_sums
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
    """Runs the part of a training step from the loss to the optimizer update.

    It scales the loss, accumulates gradients, unscales and clips them, steps the optimizer, and
    advances a per-step scheduler. It also clears the gradients, so do not call `zero_grad()`. Put
    it in the checkpoint's state, beside the model and the optimizer.

    An update whose gradients are NaN or infinite is skipped. On a GPU in bf16 or fp32, only a fused
    optimizer can skip an update; with any other, a later `backward()` raises an error.

    Args:
        model: The model, already on its device and with fp32 parameters. It may be wrapped in DDP
            or sharded with FSDP2.
        optimizer: An optimizer, or a list of optimizers that step together or not at all.
        dtype: `torch.float32`, `torch.bfloat16` or `torch.float16`. The default is fp32 on a CPU,
            bf16 on a GPU of compute capability 8 or higher, and fp16 on an older GPU.
        scheduler: A learning rate scheduler, or a list of them, to step after each update.
        accumulate: The number of micro-batches in each update (the accumulation window).
        loader: In place of `accumulate`, a `dlrt.DataLoader` with a `micro_batch_size`. Each of its
            global batches is one update, whose bits do not depend on the number of ranks. The
            loader then seeds the global generators for each micro-batch.
        clip_norm: If given, gradients are clipped to this total norm before each update.
        track_norm: Whether to compute `grad_norm` even without `clip_norm`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an option is out of range, or `scheduler` is a `ReduceLROnPlateau`.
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
        loader: DataLoader | None = None,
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
        if not isinstance(loader, DataLoader | None):
            raise TypeError(f"loader must be a dlrt.DataLoader, not a {type(loader).__name__}")
        if loader is not None:
            take_over_sums(model)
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
            None if loader is None else loader._native,
            None if loader is None else _other_buffers(model, norms),
            _seed_numpy_and_python,
        )
        self._device_type = self._native.device().type
        self._dtype = self._native.dtype()
        self._uncompiled = torch.compiler.disable(_call)  # type: ignore[no-untyped-call]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the forward pass computes in."""
        return self._dtype

    @property
    def scaler(self) -> GradScaler:
        """The loss scaler, which is enabled only in fp16."""
        scaler = GradScaler.__new__(GradScaler)
        scaler._native = self._native.scaler()
        return scaler

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last update's gradient norm before clipping.

        It is None before the first update, and unless `clip_norm` or `track_norm` is set.
        """
        return self._native.grad_norm()

    @property
    def loss(self) -> torch.Tensor:
        """With a `loader`, the mean loss of the last update's global batch, alike on all ranks."""
        return self._native.loss()

    @property
    def skipped_steps(self) -> int:
        """The number of updates skipped in the whole run. Reading it may wait for the GPU."""
        return self._native.skipped_steps()

    def autocast(self) -> torch.autocast:
        """Returns the context manager in which to run the forward pass and compute the loss."""
        if torch.compiler.is_compiling():
            kind = torch.autocast
        else:
            kind = _Autocast
            self._native.before_forward()
        if self._dtype is torch.float32:
            return kind(self._device_type, enabled=False)
        return kind(self._device_type, self._dtype)

    def backward(self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None) -> bool:
        """Runs the backward pass of one micro-batch, and updates at the end of a window.

        The update uses the mean of the micro-batches' losses, over all ranks.

        Args:
            loss: The micro-batch's mean loss, as a tensor with one element.
            weight: The micro-batch's weight in that mean, such as its number of tokens. Within an
                accumulation window, either every rank passes weights or none does.

        Returns:
            True if this call ended an accumulation window, even if the update was skipped.

        Raises:
            ValueError: If `loss` is not a scalar that requires grad, or `weight` is negative.
            RuntimeError: If 50 updates in a row were skipped, or an update that could not be
                skipped has corrupted the weights.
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
        """Ends the accumulation window early, and updates with the gradients gathered so far.

        Returns:
            False if there were no accumulated gradients, so that nothing was done.
        """
        return bool(self._uncompiled(self._native.flush))


def _call(function: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    return function(*args, **kwargs)


def _other_buffers(model: nn.Module, norms: list[nn.Module]) -> Callable[[], list[Any]] | None:
    """Not those that are left out of a state_dict, which are caches that may grow on one rank."""
    skipped = {(id(norm), name) for norm in norms for name in _STATISTICS}
    places = [
        (module._buffers, name)
        for module in model.modules()
        for name in module._buffers
        if name not in module._non_persistent_buffers_set and (id(module), name) not in skipped
    ]

    def buffers() -> list[Any]:
        found = (owner[name] for owner, name in places)
        return [each for each in found if each is not None and not shards.is_sharded(each)]

    return buffers if places else None


def _seed_numpy_and_python(key: int) -> None:
    np.random.seed(key % 2**32)
    random.seed(key)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, Sequence) else [value]


def _has_native_bf16(device: torch.device) -> bool:
    # torch.cuda.is_bf16_supported() also counts emulation, as on a T4 or a V100.
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8
