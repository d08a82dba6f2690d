import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from dlrt import _C
from dlrt._checks import as_float, as_int
from dlrt._errors import Preempted
from dlrt._lifetime import close_with
from dlrt._loader import DataLoader
from dlrt._wandb import WandbWriter
from dlrt._world import rank_and_size


class Meter:
    """Shows a progress line, and logs metrics and timings to `meter.jsonl` for `dlrt report`.

    Pass it to the `CheckpointManager` as `meter=`, which then counts the steps and closes it.
    Without a manager, call `step()` yourself. It does nothing on ranks other than 0.

    Args:
        directory: The local directory for the log. If it is the manager's directory, the log is
            mirrored with the checkpoints.
        loader: The training `dlrt.DataLoader`, from which the meter reads the samples per second
            and the time spent waiting for data.
        every_steps: The number of steps in each line of the log. By default a line covers 1% of the
            job's time so far, and at most 10 seconds.
        progress: Whether to show the progress line on stderr.
        tensorboard: Whether to write the curves for TensorBoard too, in `tensorboard/meter` under
            `directory`. Writing them needs no other package.
        wandb: Whether to send the curves to Weights & Biases too, which needs the `wandb` package.
            A dict turns it on and gives arguments for `wandb.init`, such as `project` or `config`.
            The meter starts, resumes and finishes that run itself.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        loader: DataLoader | None = None,
        every_steps: int | None = None,
        progress: bool = True,
        tensorboard: bool = False,
        wandb: bool | Mapping[str, Any] = False,
    ) -> None:
        if not isinstance(loader, DataLoader | None):
            raise TypeError(
                "loader must be a dlrt.DataLoader. With any other loader, leave it out and call "
                "meter.record(samples=n)."
            )
        if "://" in os.fspath(directory):
            raise ValueError(f"{directory} is a URL. Pass the run's local directory.")
        if not isinstance(tensorboard, bool):
            raise TypeError(
                f"tensorboard must be True or False, not {tensorboard!r}. The event files go in "
                "tensorboard/meter under the meter's directory."
            )
        path = Path(directory).expanduser()
        self._native = _C.Meter(
            path,
            None if loader is None else functools.partial(loader._native.stats, False),
            as_int("every_steps", every_steps),
            bool(progress),
            *rank_and_size(),
            tensorboard,
            [] if wandb is False else [WandbWriter(wandb, default_name=path.resolve().name)],
        )
        self._close = close_with(self, functools.partial(self._native.close, True))

    def record(self, /, *, samples: int | None = None, **values: float | torch.Tensor) -> None:
        """Records values, whose means go into the log's next line. It does not wait for the GPU.

        Args:
            samples: The number of samples or tokens that this rank has just processed. It is used
                instead of the loader's count.
            **values: Numbers or one-element tensors by name, as in `loss=loss`.

        Raises:
            ValueError: If a name is reserved by the log, or a tensor is not a scalar.
        """
        if samples is not None:
            self._native.add_samples(as_int("samples", samples))
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                self._native.record_tensor(name, value)
            else:
                self._native.record_number(name, as_float(name, value))

    def step(self, step: int) -> None:
        """Reports that a step has finished. Call it only if no manager has this meter.

        Args:
            step: The number of steps completed, including those before a restart.
        """
        self._native.step(as_int("step", step))

    def close(self) -> None:
        """Writes the log's last line. A `CheckpointManager` closes its own meter."""
        self._close()

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is Preempted:
            self._native.noticed()
        self._native.close(kind is None)
