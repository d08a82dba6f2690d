import functools
import os
from pathlib import Path

import torch

from dlrt import _C
from dlrt._checks import as_float, as_int
from dlrt._errors import Preempted
from dlrt._lifetime import close_with
from dlrt._loader import DataLoader
from dlrt._world import rank_and_size


class Meter:
    """Shows a progress line, and logs where the time goes to `meter.jsonl`, for `dlrt report`.

    Pass it to the CheckpointManager as `meter=`, with the same directory; or else call `step()`.
    On any rank but 0 it does nothing.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        loader: DataLoader | None = None,
        every_steps: int | None = None,
        progress: bool = True,
    ) -> None:
        if not isinstance(loader, DataLoader | None):
            raise TypeError(
                "loader must be a dlrt.DataLoader. With any other loader, leave it out and call "
                "meter.record(samples=n)."
            )
        if "://" in os.fspath(directory):
            raise ValueError(f"{directory} is a URL. Pass the run's local directory.")
        self._native = _C.Meter(
            Path(directory).expanduser(),
            None if loader is None else functools.partial(loader._native.stats, False),
            as_int("every_steps", every_steps),
            bool(progress),
            *rank_and_size(),
        )
        self._close = close_with(self, functools.partial(self._native.close, True))

    def record(self, /, *, samples: int | None = None, **values: float | torch.Tensor) -> None:
        """Adds to the means of the log's next line. It does not wait for a device.

        `samples` counts this rank's samples or tokens, in place of the loader's count.
        """
        if samples is not None:
            self._native.add_samples(as_int("samples", samples))
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                self._native.record_tensor(name, value)
            else:
                self._native.record_number(name, as_float(name, value))

    def step(self, step: int) -> None:
        """With no manager: the run has now taken `step` steps, counting those before a restart."""
        self._native.step(as_int("step", step))

    def close(self) -> None:
        """Writes the last line. A manager closes its own meter."""
        self._close()

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is Preempted:
            self._native.noticed()
        self._native.close(kind is None)
