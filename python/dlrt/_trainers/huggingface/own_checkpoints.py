"""The Trainer's own `checkpoint-N` folders, as what a run resumes from."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from transformers import Trainer

from dlrt._loader.foreign import shield_workers_of
from dlrt._spot import Action, SpotWatcher
from dlrt._trainers.job import make_durable

MARK = "dlrt"
"""Among a folder's callback states: dlrt saved at that step too, and more exactly."""


def newest_folder(directory: Path) -> str | None:
    """The Trainer writes trainer_state.json last, so a save that was cut short has none."""
    paths, is_run = directory.glob("checkpoint-*"), any(directory.glob(".generation-*"))
    numbered = [path for path in paths if re.fullmatch(r"checkpoint-\d+", path.name)]
    for path in sorted(numbered, key=lambda path: -int(path.name.partition("-")[2])):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
            state = json.loads((path / "trainer_state.json").read_bytes())
            if not is_run or MARK not in (state.get("stateful_callbacks") or ()):
                return str(path)
    return None


def unsupported_strategy(trainer: Any) -> str | None:
    """The name of one whose state dlrt cannot save."""
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    is_fsdp1 = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1
    return "FSDP1" if is_fsdp1 else None


class SavesOnNotice(Trainer):
    """The mixin for such a strategy."""

    dlrt_watcher: SpotWatcher
    _dlrt_step: int | None = None

    def get_train_dataloader(self) -> Any:
        shield_workers_of(loader := super().get_train_dataloader())
        return loader

    def get_eval_dataloader(self, *args: Any, **options: Any) -> Any:
        shield_workers_of(loader := super().get_eval_dataloader(*args, **options))
        return loader

    def get_batch_samples(self, *args: Any, **options: Any) -> Any:
        """The Trainer looks at `max_steps` only after a step, and so would overshoot."""
        self._dlrt_step = self.state.global_step
        if self.state.global_step < self.state.max_steps:
            return super().get_batch_samples(*args, **options)
        self.control.should_training_stop = True
        return [], None

    def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> None:
        step, action = self.state.global_step, Action.CONTINUE
        if step != self._dlrt_step:
            self._dlrt_step, action = step, self.dlrt_watcher.check()
            if step >= self.state.max_steps:  # Saved, so that a rerun finds nothing to do.
                action = Action.SAVE
        self.control.should_save |= action is not Action.CONTINUE
        self.control.should_evaluate &= action is not Action.STOP  # It would come before the save.
        super()._maybe_log_save_evaluate(*args, **options)
        folder = Path(self.args.output_dir or ".", f"checkpoint-{step}")
        if action is not Action.CONTINUE:
            self.accelerator.wait_for_everyone()
            if self.is_local_process_zero() and folder.exists():
                make_durable(folder)
        if action is Action.STOP:
            self.dlrt_watcher.exit()
