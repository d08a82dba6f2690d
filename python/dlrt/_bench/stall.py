"""The time that a save takes from the training loop."""

import contextlib
import time
from pathlib import Path
from typing import Any

import dlrt
from dlrt._bench.measure import seconds
from dlrt._bench.workload import Workload


class StallClock(contextlib.ExitStack):
    """Holds a manager for the workload, and closes it on leaving `with`."""

    def __init__(self, work: Workload, directory: Path, **options: Any) -> None:
        super().__init__()
        self._work = work
        self._marks: list[float] = []
        # Hooks run in order, so the manager's fence falls between these two.
        self.enter_context(work.optimizer.register_step_pre_hook(self._mark))
        self.manager = self.enter_context(
            dlrt.CheckpointManager(directory, work.state(), **options)
        )
        self.enter_context(work.optimizer.register_step_pre_hook(self._mark))

    def _mark(self, *_: object) -> None:
        self._marks.append(time.perf_counter())

    def stall(self) -> float:
        """Saves between two steps: the time in `save`, and in the next step's fence."""
        self._work.step()
        in_save = seconds(self.manager.save)
        self._work.step()
        self.manager.wait()
        return in_save + self._marks[-1] - self._marks[-2]
