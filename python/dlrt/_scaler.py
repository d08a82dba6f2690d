import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from dlrt import _C
from dlrt._checks import as_float, as_int
from dlrt._state.adapter import Native


def optimizer_ref(optimizer: Optimizer, step: Callable[[], None] | None = None) -> _C.OptimizerRef:
    """Shows C++ an optimizer. `step` replaces a plain call of its step()."""

    def parameters() -> list[torch.Tensor]:
        return [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def plain_step() -> None:
        (step or optimizer.step)()

    def fused_step(grad_scale: torch.Tensor | None, found_inf: torch.Tensor) -> None:
        if grad_scale is None and not all(g.get("fused", True) for g in optimizer.param_groups):
            # A group, or a state that was loaded, has turned the fused kernel off.
            if not found_inf:
                plain_step()
            return
        vars(optimizer).update(grad_scale=grad_scale, found_inf=found_inf)
        try:
            plain_step()
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]

    fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    return _C.OptimizerRef(optimizer, parameters, plain_step, fused_step if fused else None)


class GradScaler(Native):
    """Dynamic loss scaling: a drop-in replacement for `torch.amp.GradScaler`.

    It gives the same numbers as torch's scaler, and each can load the other's `state_dict()`.

    Args:
        device: Optional, because the scale is kept on the device of the first loss. If it is a CUDA
            device and CUDA is not available, scaling is disabled with a warning.
        init_scale: The initial scale.
        growth_factor: What the scale is multiplied by after `growth_interval` iterations in a row
            without an overflow.
        backoff_factor: What the scale is multiplied by after an overflow.
        growth_interval: The number of iterations without an overflow after which the scale grows.
        enabled: If False, nothing is scaled and `step()` just calls the optimizer's.
    """

    _native: _C.GradScaler

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        wants_cuda = device is not None and torch.device(device).type == "cuda"
        if enabled and wants_cuda and not torch.cuda.is_available():
            warnings.warn("GradScaler is disabled, because CUDA is not available.", stacklevel=2)
            enabled = False
        self._native = _C.GradScaler(
            as_float("init_scale", init_scale),
            as_float("growth_factor", growth_factor),
            as_float("backoff_factor", backoff_factor),
            as_int("growth_interval", growth_interval),
            enabled,
        )

    def scale(self, outputs: torch.Tensor | Iterable[Any]) -> Any:
        """Multiplies a loss by the current scale.

        Args:
            outputs: A tensor, or an iterable of tensors.

        Returns:
            The scaled tensor or tensors. A list or a tuple keeps its type.
        """
        if isinstance(outputs, torch.Tensor):
            return self._native.scale(outputs)
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides an optimizer's gradients by the scale, in place. Call it before clipping.

        Args:
            optimizer: The optimizer whose gradients to unscale.

        Raises:
            RuntimeError: If `unscale_()` or `step()` was already called for this optimizer since
                the last `update()`.
        """
        self._native.unscale_(optimizer_ref(optimizer))

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales the gradients if needed, and steps the optimizer unless one overflowed.

        Args:
            optimizer: The optimizer to step.
            *args: Passed to `optimizer.step()`.
            **kwargs: Passed to `optimizer.step()`. `closure` is not supported while scaling is
                enabled.

        Returns:
            What `optimizer.step()` returned, or None if it was not called.
        """
        if "closure" in kwargs and self.is_enabled():
            raise RuntimeError("a closure cannot be used with loss scaling")
        results = [None]
        self._native.step(
            optimizer_ref(optimizer, lambda: results.append(optimizer.step(*args, **kwargs)))
        )
        return results[-1]

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Adjusts the scale. Call it once at the end of each iteration.

        Args:
            new_scale: If given, the scale is set to this value instead.
        """
        self._native.update(None if new_scale is None else torch.as_tensor(new_scale))

    def is_enabled(self) -> bool:
        """Returns whether loss scaling is on."""
        return self._native.is_enabled()

    def get_scale(self) -> float:
        """Returns the current scale, or 1.0 if scaling is disabled. It waits for the GPU."""
        return self._native.get_scale()

    def get_growth_factor(self) -> float:
        """Returns what the scale is multiplied by when it grows."""
        return self._native.schedule()[0]

    def get_backoff_factor(self) -> float:
        """Returns what the scale is multiplied by after an overflow."""
        return self._native.schedule()[1]

    def get_growth_interval(self) -> int:
        """Returns the number of iterations without an overflow after which the scale grows."""
        return self._native.schedule()[2]

    def set_growth_factor(self, new_factor: float) -> None:
        """Sets what the scale is multiplied by when it grows.

        Args:
            new_factor: The new growth factor, which should be above 1.
        """
        self._native.set_schedule(new_factor, self.get_backoff_factor(), self.get_growth_interval())

    def set_backoff_factor(self, new_factor: float) -> None:
        """Sets what the scale is multiplied by after an overflow.

        Args:
            new_factor: The new backoff factor, which should be between 0 and 1.
        """
        self._native.set_schedule(self.get_growth_factor(), new_factor, self.get_growth_interval())

    def set_growth_interval(self, new_interval: int) -> None:
        """Sets the number of iterations without an overflow after which the scale grows.

        Args:
            new_interval: The new number of iterations.
        """
        self._native.set_schedule(self.get_growth_factor(), self.get_backoff_factor(), new_interval)
