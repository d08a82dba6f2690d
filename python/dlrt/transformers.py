"""A callback for Hugging Face's Trainer."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import Trainer, TrainerCallback, TrainingArguments

from dlrt._meter import Meter
from dlrt._spot import SpotWatcher
from dlrt._trainers.huggingface.model_files import ModelFiles
from dlrt._trainers.huggingface.own_checkpoints import (
    SavesOnNotice,
    newest_folder,
    unsupported_strategy,
)
from dlrt._trainers.huggingface.resuming import Resuming
from dlrt._trainers.job import Job
from dlrt._trainers.options import Options, local_directory

__all__ = ["ModelFiles", "SpotCallback"]


class SpotCallback(TrainerCallback):
    """Makes a Trainer save in the background, and resume bit for bit after any interruption.

    The run's directory is the Trainer's `output_dir`. After a notice, the job saves and raises
    `dlrt.Preempted`. `train()` resumes by itself when the script is run again.

    Args:
        mirror: A directory or an `s3://bucket/prefix` that outlives the instance. It gets the
            checkpoints and the other files of `output_dir`.
        meter: Whether to keep a log for `dlrt report`, or the `dlrt.Meter` to keep it with.
        every_steps: Also saves at each multiple of this step.
        state: More objects that training changes, by name, as for a `dlrt.CheckpointManager`.
        **options: Those of `dlrt.SpotWatcher`, and those of `dlrt.CheckpointManager` for timed
            saves, retention, the mirror, `skip_unchanged` and `staging_bytes`.
    """

    def __init__(
        self,
        *,
        mirror: str | os.PathLike[str] | None = None,
        meter: Meter | bool = True,
        every_steps: int | None = None,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._options = Options(mirror, meter, every_steps, state, options)
        self._trainer: Any = None

    def on_init_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        local_directory("output_dir", args.output_dir or ".")

    def on_train_begin(self, args: TrainingArguments, state: Any, *_: Any, **__: Any) -> None:
        if self._trainer is None and not state.is_hyper_param_search:
            raise RuntimeError(
                "this trainer's train() does not call that of transformers.Trainer, so "
                "SpotCallback could not resume it. Use a dlrt.CheckpointManager in its loop."
            )

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if isinstance(self._trainer, Resuming):
            self._trainer.dlrt_job.poll()

    @contextlib.contextmanager
    def _taking_over(self, trainer: Any, given: Any) -> Iterator[str | None]:
        """Gives the folder of the Trainer's to start from, if any."""
        directory = local_directory("output_dir", trainer.args.output_dir or ".")
        with Job(directory, self._options) as job:
            strategy = unsupported_strategy(trainer)
            folder = newest_folder(directory if strategy else job.directory)
            has_checkpoint = not strategy and job.has_checkpoint()
            if given is False and (has_checkpoint or folder):
                raise ValueError(
                    f"resume_from_checkpoint is False, but {directory} or its mirror already holds "
                    "a run. Choose new locations to start afresh, or leave it out to resume."
                )
            if strategy:
                self._options.refuse_without_manager(strategy)
                if trainer.args.save_only_model or self._options.every_steps:
                    raise ValueError(
                        f"a run with {strategy} resumes from the Trainer's own checkpoints. Turn "
                        "save_only_model off, and set save_steps in place of every_steps."
                    )
                trainer.dlrt_watcher = job.enter_context(SpotWatcher(**self._options.for_watcher))
            trainer.dlrt_options, own_class = self._options, type(trainer)
            mixin = SavesOnNotice if strategy else Resuming
            trainer.__class__ = type(own_class.__name__, (mixin, own_class), {})
            job.callback(setattr, trainer, "__class__", own_class)
            self._trainer = trainer
            job.callback(setattr, self, "_trainer", None)
            yield None if has_checkpoint else folder or (None if isinstance(given, bool) else given)


def _with_spot_callback(train: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(train)
    def wrapper(
        self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **options: Any
    ) -> Any:
        callbacks = self.callback_handler.callbacks
        spot = next((each for each in callbacks if isinstance(each, SpotCallback)), None)
        if spot is None or trial is not None:
            return train(self, resume_from_checkpoint, trial, *args, **options)
        with spot._taking_over(self, resume_from_checkpoint) as source:
            return train(self, source, trial, *args, **options)

    return wrapper


# No callback is given its trainer, or has a say in where training starts. A Trainer that has no
# SpotCallback is not affected.
Trainer.train = _with_spot_callback(Trainer.train)  # type: ignore[method-assign]
