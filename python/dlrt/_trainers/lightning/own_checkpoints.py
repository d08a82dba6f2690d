"""Lightning's own checkpoints, `spot-<number>-step-<step>.ckpt`, as what a run resumes from."""

import re
import shutil
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.utils._pytree import tree_leaves

from dlrt._loader import DataLoader
from dlrt._spot import Action, SpotWatcher
from dlrt._trainers.job import make_durable


def unsupported_strategy(trainer: Trainer) -> str | None:
    """The name of one whose state dlrt cannot save."""
    if isinstance(trainer.strategy, DeepSpeedStrategy):
        return "DeepSpeed"
    if any(isinstance(each, ModelPruning) for each in trainer.callbacks):  # type: ignore[attr-defined]
        return "ModelPruning"  # It renames the weights as training goes on.
    return "FSDP1" if isinstance(trainer.strategy, FSDPStrategy) else None


def _saved(directory: Path) -> dict[int, Path]:
    """By their numbers, which count the saves."""
    paths = directory.glob("spot-*.ckpt")
    found = ((re.fullmatch(r"spot-(\d+)-step-\d+\.ckpt", path.name), path) for path in paths)
    return {int(match[1]): path for match, path in found if match}


def resume_from_newest(trainer: Trainer, directory: Path) -> None:
    if saved := trainer.strategy.broadcast(_saved(directory)):
        trainer._checkpoint_connector.restore(saved[max(saved)])


class SavesOnNotice(Callback):
    """For such a strategy. It comes last, so that a save has what the others make of a step."""

    def __init__(self, directory: Path, watcher: SpotWatcher, every_steps: int | None) -> None:
        self._directory, self._watcher, self._every_steps = directory, watcher, every_steps
        self._action = Action.CONTINUE

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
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

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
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

    def _save(self, trainer: Trainer) -> None:
        scratch = self._directory / ".spot.tmp"
        trainer.save_checkpoint(scratch, weights_only=False)
        trainer.strategy.checkpoint_io.teardown()  # An asynchronous one then finishes.
        trainer.strategy.barrier()
        if trainer.local_rank == 0 and scratch.exists():
            make_durable(scratch)
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            older = _saved(self._directory)
            name = f"spot-{max(older, default=0) + 1}-step-{trainer.global_step}.ckpt"
            make_durable(scratch.rename(scratch.with_name(name)))
            for path in older.values():
                (shutil.rmtree if path.is_dir() else Path.unlink)(path)
        trainer.strategy.barrier()
