"""Which checkpoints are kept."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from dlrt import _C
from dlrt._checks import as_int

KeepRule = Callable[[dict[int, dict[str, float]]], Iterable[int]]


@dataclass(frozen=True)
class Best:
    """Keeps the `k` steps with the best recorded `metric`.

    Args:
        metric: A name that the script passes to `SaveHandle.record`.
        mode: "min" if lower is better, or "max". It may be left out where the name tells, as
            "val_loss" and "accuracy" do.
        k: How many steps to keep.
    """

    metric: str
    mode: Literal["min", "max"] | None = None
    k: int = 1

    def __post_init__(self) -> None:
        if self.mode is None:
            object.__setattr__(self, "mode", "max" if _C.maximises(self.metric) else "min")
        if self.mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {self.mode!r}')

    def _native(self) -> _C.Best:
        return _C.Best(self.metric, self.mode == "max", as_int("k", self.k))


def native_rule(rule: KeepRule) -> Callable[[dict[int, dict[str, float]]], list[int]]:
    def call(steps: dict[int, dict[str, float]]) -> list[int]:
        given = rule(steps)
        kept = list(given)
        if any(type(each) is bool for each in (given.values() if type(given) is dict else kept)):
            raise TypeError("it must return the steps to keep, and not True or False for each")
        return [as_int("a step that it returned", step) for step in kept]

    if not callable(rule):
        raise TypeError(f"keep_rule must be a function that returns steps, not {rule!r}")
    return call
