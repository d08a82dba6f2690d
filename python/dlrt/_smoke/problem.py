"""A linear regression, and its losses as NumPy computes them on the CPU in 64 bits."""

import functools
from collections.abc import Sequence

import numpy as np

# The loss falls by a few percent in all, so a looser bound would pass a wrong gradient.
_TOLERANCE = 1e-4


class Failed(Exception):
    """A check ran, and its result is wrong."""


class Problem:
    rate = 0.01
    steps = 100

    def __init__(self) -> None:
        draw = np.random.default_rng(0).standard_normal
        self.x = draw((1024, 1024), dtype=np.float32)
        self.y = draw((1024, 128), dtype=np.float32)
        self.weight = draw((1024, 128), dtype=np.float32) / 32

    @functools.cached_property
    def _expected(self) -> list[float]:
        """The errors alone are followed, which takes one product a step."""
        x = self.x.astype(np.float64)
        errors, kernel, losses = x @ self.weight - self.y, x @ x.T + 1, []
        for _ in range(self.steps):
            losses.append(float(np.mean(errors**2)))
            errors -= self.rate * 2 / errors.size * (kernel @ errors)
        return losses

    def judge(self, losses: Sequence[float]) -> str:
        course = f"from {losses[0]:.5f} to {losses[-1]:.5f}"
        if not losses[-1] < losses[0]:
            raise Failed(f"the loss went {course}, but should have fallen.")
        error = np.max(np.abs(np.divide(losses, self._expected) - 1))
        if not error <= _TOLERANCE:
            raise Failed(
                f"the loss differs by up to {error:.1e} from the CPU's, but the tolerance is "
                f"{_TOLERANCE:g}."
            )
        return f"the loss fell {course}, within {error:.0e} of the CPU's"
