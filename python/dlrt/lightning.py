"""A callback for Lightning's Trainer."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from dlrt._meter import Meter
from dlrt._spot import SpotWatcher
from dlrt._trainers.job import Job, samples_in
from dlrt._trainers.lightning import loops
from dlrt._trainers.lightning.fit import Fit
from dlrt._trainers.lightning.own_checkpoints import (
    SavesOnNotice,
    resume_from_newest,
    unsupported_strategy,
)
from dlrt._trainers.options import Options, local_directory

__all__ = ["SpotCallback"]


class SpotCallback(Callback):
    """Makes a Trainer save in the background, and resume bit for bit after any interruption.

    After a notice, the job saves and raises `dlrt.Preempted`. `Trainer.fit()` resumes by itself
    when the script is run again.

    Args:
        directory: The run's local directory. The default is the trainer's `default_root_dir`.
        mirror: A directory or an `s3://bucket/prefix` that outlives the instance. It gets the
            checkpoints and the other files of the run's directory.
        meter: Whether to keep a log for `dlrt report`, or the `dlrt.Meter` to keep it with.
        every_steps: Also saves at each multiple of this step.
        state: More objects that training changes, by name, as for a `dlrt.CheckpointManager`.
        **options: Those of `dlrt.SpotWatcher`, and those of `dlrt.CheckpointManager` for timed
            saves, retention, the mirror, `skip_unchanged` and `staging_bytes`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        mirror: str | os.PathLike[str] | None = None,
        meter: Meter | bool = True,
        every_steps: int | None = None,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._directory = None if directory is None else local_directory("directory", directory)
        self._options = Options(mirror, meter, every_steps, state, options)
        self._job: Job | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A run of a few batches must not be taken for the real one.
        if stage == "fit" and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.fit_loop.__class__ = loops.WatchedFitLoop
            trainer.fit_loop.epoch_loop.val_loop.__class__ = loops.ShieldedEvaluationLoop

    @contextlib.contextmanager
    def _fitting(self, trainer: Any) -> Iterator[None]:
        """Around the fit loop. Lightning has set its own handler of SIGTERM by then."""
        options = self._options
        directory = self._directory or local_directory("default_root_dir", trainer.default_root_dir)
        with Job(directory, options) as job:
            if strategy := unsupported_strategy(trainer):
                options.refuse_without_manager(strategy)
                resume_from_newest(trainer, directory)
                watcher = job.enter_context(SpotWatcher(**options.for_watcher))
                trainer.callbacks.append(
                    saver := SavesOnNotice(directory, watcher, options.every_steps)
                )
                job.callback(trainer.callbacks.remove, saver)
            else:
                job.enter_context(loops.resuming(trainer.fit_loop, Fit(trainer, job)))
            self._job = job
            job.callback(setattr, self, "_job", None)
            yield

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._job is None or self._job.meter is None:
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._job.meter.record(loss=loss * trainer.accumulate_grad_batches)
        self._job.meter.record(samples=samples_in(batch))

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._job is not None:
            self._job.poll()
