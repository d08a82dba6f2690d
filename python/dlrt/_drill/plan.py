"""When to interrupt. Pure."""

import itertools
import random
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Interruption:
    kind: Literal["kill", "notice"]
    step: int
    """It is sent once the run has counted this step,"""
    delay: float
    """and this many steps' time has passed."""
    ceiling: int
    """The run waits here if the interruption has not reached it yet."""


def plan(steps: int, kills: int, notices: int, seed: int) -> list[Interruption]:
    """One interruption in each equal stretch of a run, all before its last step."""
    count = kills + notices
    chance = random.Random(seed)
    kinds: list[Literal["kill", "notice"]] = ["kill"] * kills
    kinds += ["notice"] * notices
    chance.shuffle(kinds)
    edges = [1 + (steps - 1) * i // count for i in range(count + 1)]
    moments = [chance.randrange(low, high) for low, high in itertools.pairwise(edges)]
    return [
        Interruption(kind, step, chance.uniform(0, 2), (step + following) // 2)
        for kind, step, following in zip(kinds, moments, [*moments[1:], steps], strict=True)
    ]
