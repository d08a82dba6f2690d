"""The model that is trained and saved."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class Workload:
    """A stack of feed-forward blocks with AdamW, whose state takes about `mib` MiB."""

    def __init__(
        self,
        mib: int,
        device: torch.device | str = "cpu",
        rows: int = 64,
        spread: Callable[[nn.Module], nn.Module] | None = None,
    ) -> None:
        blocks = 16
        parameters = mib * 2**20 / 12  # Four bytes each, and two moments.
        width = max(8, round(math.sqrt(parameters / blocks / 8) / 8) * 8)
        torch.manual_seed(0)
        self.model: nn.Module = nn.Sequential(
            *(
                nn.Sequential(
                    nn.LayerNorm(width),
                    nn.Linear(width, 4 * width),
                    nn.GELU(),
                    nn.Linear(4 * width, width),
                )
                for _ in range(blocks)
            )
        ).to(device)
        if spread is not None:
            self.model = spread(self.model)
        self.batch = torch.randn(rows, width).to(device)
        self.optimizer = self.new_optimizer()
        self.step()

    def new_optimizer(self) -> torch.optim.AdamW:
        return torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def step(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()

    def time_of_steps(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            self.step()
        return time.perf_counter() - start

    def state(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer}

    def tensors(self) -> list[torch.Tensor]:
        moments = [t for entry in self.optimizer.state.values() for t in entry.values()]
        return [*self.model.parameters(), *moments]
