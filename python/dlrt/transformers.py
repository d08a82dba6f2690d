"""A callback for Hugging Face's Trainer."""

import contextlib
import functools
import json
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from dlrt._spot import Action, SpotWatcher
from dlrt._trainers import shield_workers_of

__all__ = ["SpotCallback"]


class SpotCallback(TrainerCallback):
    """A Trainer callback that saves and stops on a preemption notice, and resumes on restart.

    After a notice, it saves at a step that all ranks agree on, and raises `dlrt.Preempted`. Pass it
    in `Trainer(callbacks=[...])`, not to `add_callback()`. `train()` then resumes from the newest
    complete checkpoint in `output_dir`, which should outlive the instance.

    Args:
        **watcher_options: Passed to `dlrt.SpotWatcher`.
    """

    def __init__(self, **watcher_options: Any) -> None:
        self._options = watcher_options
        self._watcher: SpotWatcher | None = None
        self._action = Action.CONTINUE

    def on_init_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        # No hook can choose the checkpoint, nor is any given the trainer, which is the caller.
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
        trainer = next(each for each in callers if isinstance(each, Trainer))
        train, get_eval_dataloader = trainer.train, trainer.get_eval_dataloader
        get_batch_samples = trainer.get_batch_samples

        @functools.wraps(train)
        def resuming(resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
            given = None if resume_from_checkpoint is True else resume_from_checkpoint
            try:
                return train(_newest(trainer.args) or given, *others, **options)
            finally:
                self._close()

        def shielded(*others: Any, **options: Any) -> Any:
            loader = get_eval_dataloader(*others, **options)
            shield_workers_of(loader)
            return loader

        def unless_done(*others: Any, **options: Any) -> Any:
            """The Trainer looks at `max_steps` only after a step, and so would overshoot."""
            if trainer.state.global_step < trainer.state.max_steps:
                return get_batch_samples(*others, **options)
            trainer.control.should_training_stop = True
            return [], None

        vars(trainer).update(
            train=resuming, get_eval_dataloader=shielded, get_batch_samples=unless_done
        )

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **others: Any
    ) -> None:
        if args.save_only_model:
            raise ValueError("a run cannot resume with save_only_model=True. Turn it off.")
        if state.global_step == 0 and not state.is_hyper_param_search and (newest := _newest(args)):
            raise RuntimeError(
                f"training would restart from step 0 and overwrite {newest}. Pass SpotCallback in "
                "Trainer(callbacks=[...]), or choose another output_dir."
            )
        shield_workers_of(others.get("train_dataloader"))
        self._close()
        self._watcher, self._action = SpotWatcher(**self._options), Action.CONTINUE

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        assert self._watcher is not None
        self._action = self._watcher.check()
        if state.global_step >= state.max_steps:  # Saved, so that a rerun finds nothing to do.
            self._action = Action.SAVE
        if self._action is not Action.CONTINUE:
            control.should_save = True
        if self._action is Action.STOP:
            control.should_evaluate = False  # It would come before the save.

    def on_save(self, *_: Any, **__: Any) -> None:
        if self._action is not Action.CONTINUE:
            os.sync()  # The Trainer syncs nothing, and the instance may be about to lose power.
        if self._action is Action.STOP and self._watcher is not None:
            self._watcher.exit()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close()

    def _close(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
        self._watcher = None


def _newest(args: TrainingArguments) -> str | None:
    """The Trainer writes trainer_state.json last, so a save that was cut short has none."""
    paths = Path(args.output_dir or ".").glob("checkpoint-*")
    numbered = [path for path in paths if re.fullmatch(r"checkpoint-\d+", path.name)]
    for path in sorted(numbered, key=lambda path: -int(path.name.partition("-")[2])):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
            json.loads((path / "trainer_state.json").read_bytes())
            return str(path)
    return None
