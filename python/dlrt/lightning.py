"""A callback for Lightning's Trainer."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any
from unittest import mock

from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils._pytree import tree_leaves

from dlrt._checks import as_int
from dlrt._loader import DataLoader
from dlrt._spot import Action, SpotWatcher
from dlrt._trainers import shield_workers_of

__all__ = ["SpotCallback"]


class SpotCallback(Callback):
    """A Lightning callback that saves and stops on a preemption notice, and resumes on restart.

    After a notice, it saves at a step that all ranks agree on, and raises `dlrt.Preempted`. It also
    saves at the end of each epoch. It keeps one checkpoint, from which `Trainer.fit()` resumes
    automatically.

    Args:
        directory: Where to keep the checkpoint. It should outlive the instance, as on EFS. The
            default is the trainer's `default_root_dir`.
        every_steps: If given, also saves every this many optimizer steps.
        **watcher_options: Passed to `dlrt.SpotWatcher`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        every_steps: int | None = None,
        **watcher_options: Any,
    ) -> None:
        if every_steps is not None and as_int("every_steps", every_steps) < 1:
            raise ValueError(f"every_steps must be at least 1, not {every_steps}")
        self._directory = directory
        self._every_steps = every_steps
        self._options = watcher_options
        self._action = Action.CONTINUE
        self._undo = contextlib.ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        # So that a checkpoint has what the other callbacks make of the step.
        trainer.callbacks = [each for each in trainer.callbacks if each is not self] + [self]  # type: ignore[attr-defined]

        # Lightning has no hook that could choose the checkpoint, or see a loader before it starts.
        connector, process = trainer._checkpoint_connector, trainer.strategy.process_dataloader
        resume, saved = connector.resume_start, trainer.strategy.broadcast(self._saved(trainer))

        def resume_start(given: Any = None, *args: Any, **kwargs: Any) -> None:
            resume(saved[max(saved)] if saved else given, *args, **kwargs)

        def process_dataloader(loader: object) -> object:
            loader = process(loader)
            _auto_add_worker_init_fn(loader, trainer.global_rank)  # It yields to any other.
            shield_workers_of(loader)
            return loader

        for owner, patch in ((connector, resume_start), (trainer.strategy, process_dataloader)):
            self._undo.enter_context(mock.patch.object(owner, patch.__name__, patch))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not sooner, or Lightning's handler of SIGTERM, which saves nothing, would replace it.
        self._watcher = SpotWatcher(**self._options)
        self._undo.callback(delattr, self, "_watcher")
        self._undo.callback(self._watcher.close)
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        before, self._step = self._step, trainer.global_step
        if self._step == before:  # A checkpoint holds no accumulated gradients.
            return
        self._action, every = self._watcher.check(), self._every_steps
        if self._action is Action.CONTINUE and every and self._step // every > before // every:
            self._action = Action.SAVE
        # From a save at this point of an epoch's last batch, Lightning would repeat the epoch.
        if not trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self._act(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._act(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning never asks for the batch after the last, by which a loader knows of its end.
        for loader in tree_leaves(trainer.train_dataloader):
            if (
                isinstance(loader, DataLoader)
                and trainer.fit_loop.epoch_loop._num_ready_batches_reached()
            ):
                loader.set_epoch(trainer.current_epoch + 1)
        if self._action is Action.CONTINUE:
            self._action = Action.SAVE
        self._act(trainer)

    def _act(self, trainer: Trainer) -> None:
        action, self._action = self._action, Action.CONTINUE
        if action is not Action.CONTINUE:
            self._save(trainer)
        if action is Action.STOP and self._step != trainer.max_steps:
            self._watcher.exit()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._undo.close()

    def _folder(self, trainer: Trainer) -> Path:
        directory = os.fspath(self._directory or trainer.default_root_dir)
        if "://" in directory:
            raise ValueError(
                f"{directory} is a URL. Give SpotCallback a local or mounted directory, such as "
                "one on EFS."
            )
        return Path(directory).expanduser()

    def _saved(self, trainer: Trainer) -> dict[int, Path]:
        """By their numbers, which count the saves."""
        paths = self._folder(trainer).glob("spot-*.ckpt")
        found = ((re.fullmatch(r"spot-(\d+)-step-\d+\.ckpt", path.name), path) for path in paths)
        return {int(match[1]): path for match, path in found if match}

    def _save(self, trainer: Trainer) -> None:
        scratch = self._folder(trainer) / ".spot.tmp"
        trainer.save_checkpoint(scratch, weights_only=False)
        trainer.strategy.checkpoint_io.teardown()  # An asynchronous one then finishes.
        os.sync()
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            older = self._saved(trainer)
            name = f"spot-{max(older, default=0) + 1}-step-{trainer.global_step}.ckpt"
            scratch.rename(scratch.with_name(name))
            os.sync()
            for path in older.values():
                (shutil.rmtree if path.is_dir() else Path.unlink)(path)
        trainer.strategy.barrier()
