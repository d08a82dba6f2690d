import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from dlrt import _C
from dlrt._checks import as_float, as_int


def scale_lr(
    lr: float, base_batch_size: int, batch_size: int, rule: Literal["linear", "sqrt"] = "linear"
) -> float:
    """Scales a learning rate to a new batch size.

    Both batch sizes count all the samples in one update, over all ranks and micro-batches.

    Args:
        lr: The learning rate that works for `base_batch_size`.
        base_batch_size: The batch size that `lr` was tuned for.
        batch_size: The new batch size.
        rule: "linear" multiplies by the ratio of the sizes, as is usual for SGD. "sqrt" multiplies
            by its square root, as is usual for Adam.

    Returns:
        The learning rate for `batch_size`.
    """
    if rule not in ("linear", "sqrt"):
        raise ValueError(f'rule must be "linear" or "sqrt", not {rule!r}')
    sizes = as_int("base_batch_size", base_batch_size), as_int("batch_size", batch_size)
    return _C.scale_lr(as_float("lr", lr), *sizes, rule == "linear")


class Warmup(LRScheduler):
    """Linear learning rate warm-up, on top of any schedule.

    It multiplies the learning rates by 1/`steps` for the first update, by 2/`steps` for the second,
    and so on up to 1. Create it after any scheduler, call `step()` after each update, and put it in
    the checkpoint's state.

    Args:
        target: A per-step scheduler, which the warm-up then steps and saves. Pass the optimizer
            instead if there is no scheduler, or if it steps at other times (see `lifted`).
        steps: The number of updates that the warm-up lasts.

    Attributes:
        optimizer: The optimizer whose learning rates are changed.
        scheduler: The wrapped scheduler, or None.
    """

    def __init__(self, target: LRScheduler | Optimizer, steps: int) -> None:
        if isinstance(target, ReduceLROnPlateau):
            raise ValueError(
                "ReduceLROnPlateau needs a metric. Give Warmup the optimizer, and step the "
                "scheduler inside `with warmup.lifted():`."
            )
        if not isinstance(target, LRScheduler | Optimizer):
            raise TypeError(f"Warmup takes a scheduler or an optimizer, not {target!r}")
        self.scheduler = target if isinstance(target, LRScheduler) else None
        optimizer = self.optimizer = target.optimizer if isinstance(target, LRScheduler) else target

        def get() -> list[float]:
            return [float(group["lr"]) for group in optimizer.param_groups]

        def put(rates: list[float]) -> None:
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                if isinstance(group["lr"], torch.Tensor):
                    group["lr"].fill_(rate)
                else:
                    group["lr"] = rate

        self._native = _C.Warmup(get, put, as_int("steps", steps))

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        """The number of times that `step()` has been called, named as in torch's schedulers."""
        return int(self._native.state_dict()["step"])

    def step(self) -> None:  # type: ignore[override]
        """Advances the warm-up and the wrapped scheduler. Call it after each optimizer update."""
        if self.scheduler is not None:
            self._native.lift()
            self.scheduler.step()
        self._native.step()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """A context manager in which the optimizer has its full learning rates.

        Step a per-epoch scheduler or a `ReduceLROnPlateau` inside it, so that the scheduler does
        not see the warm-up's factor.
        """
        self._native.lift()
        try:
            yield
        finally:
            self._native.lower()

    def get_last_lr(self) -> list[float | torch.Tensor]:
        """Returns each parameter group's current learning rate, with the warm-up applied."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of the warm-up and of the wrapped scheduler."""
        inner = None if self.scheduler is None else self.scheduler.state_dict()
        return {**self._native.state_dict(), "scheduler": inner}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the warm-up and the wrapped scheduler.

        Args:
            state_dict: A result of `state_dict()`.
        """
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state_dict["scheduler"])
        self._native.load_state_dict({**state_dict, "scheduler": None})
