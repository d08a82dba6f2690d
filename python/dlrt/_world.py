from dataclasses import dataclass

import torch

from dlrt import _C


@dataclass(frozen=True)
class World:
    """This process's place in a job."""

    rank: int
    size: int
    local_rank: int
    device: torch.device


def init() -> World:
    """Picks the device, and gives torch one thread for each physical core that it may use.

    The thread count is left alone if `OMP_NUM_THREADS` is set.
    """
    return World(*_C.init())
