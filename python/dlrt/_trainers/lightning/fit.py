"""One call of `Trainer.fit`, which saves with dlrt and goes on from the very place of a save."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    ProgressBar,
    StochasticWeightAveraging,
)
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden

from dlrt._loader import DataLoader
from dlrt._loader.resumable import Resumable, resume_mixture
from dlrt._log import logger
from dlrt._state import shards
from dlrt._trainers.job import Job, get_generators, set_generators
from dlrt._trainers.lightning import logs, outputs, progress, savers
from dlrt._trainers.lightning.own_checkpoints import resume_from_newest


class Fit:
    """The loops tell it where they are."""

    def __init__(self, trainer: Any, job: Job) -> None:
        self.job = job
        self.saved: dict[str, Any] | None = None
        """What was restored, until the loops have got there."""
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._loaders: list[DataLoader] = []
        self._before_prefetch: list[Any] | None = None
        self._is_finished = False
        self._epoch = 0
        self._loaders_origin: dict[str, Any] | None = None
        self._outputs = outputs.Outputs(trainer.lightning_module)

        has_checkpoint = job.has_checkpoint()
        if not has_checkpoint:
            resume_from_newest(trainer, job.directory)
        job.open(self._state(), self._capture, self._own_folders())
        if has_checkpoint and (saved := job.restore()):
            progress.restore(trainer, saved)
            savers.reuse_lost_names(trainer, job, saved["savers"])
            logs.continue_logs(trainer, saved["logs"], saved["is_finished"])
            self.saved = saved
        self._global_step: int = trainer.global_step
        self._step = job.manager.current_step or self._global_step

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        state = dict(model=trainer.model)
        for kind, objects in dict(optimizer=trainer.optimizers, scheduler=schedulers).items():
            for number, each in enumerate(objects):
                if type(each).__name__ != "_MockOptimizer":
                    state[f"{kind}_{number}" if number else kind] = each
        return state

    def _own_folders(self) -> list[str]:
        trainer, directory = self._trainer, self.job.directory
        folders = [getattr(each, "log_dir", None) for each in trainer.loggers]
        folders += [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
        paths = (Path(folder).absolute() for folder in folders if folder)
        inside = [path.relative_to(directory) for path in paths if directory in path.parents]
        return [path.parts[0] for path in inside if not path.parts[0].startswith(".")]

    def _has_gradients_to_keep(self) -> bool:
        module = self._trainer.lightning_module
        is_midway = not module.automatic_optimization or self._loop._should_accumulate()
        return is_midway and not self._is_finished

    def _is_sharded(self) -> bool:
        return any(map(shards.is_sharded, self._trainer.lightning_module.parameters()))

    def _batching(self) -> list[Any]:
        loaders = self._trainer.fit_loop._combined_loader
        lengths = [sized_len(each) for each in loaders.flattened] if loaders is not None else []
        return [self._trainer.world_size, *lengths]

    def _capture(self) -> dict[str, Any]:
        keeps_gradients = self._has_gradients_to_keep() and not self._is_sharded()
        return progress.capture(self._trainer) | dict(
            logs=logs.capture(self._trainer),
            gradients=progress.capture_gradients(self._trainer) if keeps_gradients else [],
            loaders=self._before_prefetch or [loader.state_dict() for loader in self._loaders],
            loaders_origin=self._loaders_origin,
            outputs=self._outputs.capture(),
            batching=self._batching(),
            is_finished=self._is_finished,
            ended_epoch=self._loop._num_ready_batches_reached(),
        )

    @contextlib.contextmanager
    def making_loaders(self) -> Iterator[None]:
        """`train_dataloader()` may depend on the epoch, or split the data at random. A resumed job
        therefore calls it as the last job did."""
        counter = self._trainer.fit_loop.epoch_progress.current
        self._epoch = counter.completed
        now = dict(epoch=self._epoch, generators=get_generators())
        origin = self._loaders_origin = (self.saved or {}).get("loaders_origin") or now
        set_generators(origin["generators"])
        counter.completed = origin["epoch"]
        try:
            yield
        finally:
            counter.completed = self._epoch

    def adopt(self, combined: Any) -> None:
        """Has a new `CombinedLoader` read through dlrt's loaders, from the right place."""
        originals = [getattr(each, "original", each) for each in combined.flattened]
        self._loaders = [DataLoader.from_torch(each) for each in originals]
        combined.flattened = [
            original if original is loader else Resumable(original, loader)
            for original, loader in zip(originals, self._loaders, strict=True)
        ]
        saved = self.saved
        if saved is not None and saved["batching"] == self._batching():
            for loader, state in zip(self._loaders, saved["loaders"], strict=True):
                loader.load_state_dict(state)
            self._before_prefetch = saved["loaders"]  # The job may save before it takes a batch.
            return
        if saved is not None:
            logger.info(
                "the number of ranks or the length of a loader has changed, so the place in the "
                "data is worked out from the number of batches"
            )
        done = self._loop.batch_progress.current.completed
        is_inside = self.is_inside_epoch() if saved else self._trainer.fit_loop.restarting
        states = saved["loaders"] if saved else []
        for number, (original, each) in enumerate(zip(originals, combined.flattened, strict=True)):
            skipped = done % (sized_len(each) or done + 1) if is_inside else 0
            state = states[number] if len(states) == len(originals) else {}
            if resume_mixture(self._loaders[number], state, self._epoch, skipped):
                continue
            if each is not original or saved or not self._trainer.fit_loop.restarting:
                each.set_epoch(self._epoch)
            if each is not original:
                each.batches_to_skip = skipped

    def is_inside_epoch(self) -> bool:
        """Whether the restored checkpoint's epoch is still to be finished."""
        if self.saved is None:
            return False
        return not self.saved["is_finished"] or not self.saved["ended_epoch"]

    def has_work_left_over(self) -> bool:
        return self.saved is not None and not self.saved["is_finished"]

    def reenter_epoch(self) -> None:
        """The module's hooks may set what no checkpoint holds, such as a list of outputs."""
        trainer, saved = self._trainer, self.saved
        assert saved is not None
        if saved["is_finished"]:  # It was ended by `max_steps`, which has been raised.
            for counter in vars(trainer.fit_loop.epoch_progress).values():
                counter.processed -= 1
                counter.completed -= 1
        module = trainer.lightning_module
        for callback in trainer.callbacks:
            if isinstance(
                callback, ProgressBar | GradientAccumulationScheduler | StochasticWeightAveraging
            ):
                callback.on_train_epoch_start(trainer, module)
        call._call_lightning_module_hook(trainer, "on_train_epoch_start")

    def resume(self) -> None:
        """The module's hooks may have changed what the checkpoint holds, so it is loaded again."""
        trainer, saved = self._trainer, self.saved
        if saved is None:
            return
        hooks = ("on_train_start", "on_train_epoch_start")
        averages = any(isinstance(each, StochasticWeightAveraging) for each in trainer.callbacks)
        if averages or any(is_overridden(hook, trainer.lightning_module) for hook in hooks):
            self.job.restore()
        self._loop._results.clear()
        logs.restore_metrics(trainer, saved["logs"])
        progress.restore_gradients(trainer, saved["gradients"])
        self._outputs.restore(saved["outputs"])
        self.saved = None
        self.job.resume()

    def end_loaders_epoch(self) -> None:
        """Lightning never asks for the batch after the last, by which a loader knows of its end."""
        for loader in self._loaders:
            if loader.position:
                loader.set_epoch(loader.epoch + 1)

    def note_fetch(self) -> None:
        """Lightning holds one batch back if it does not know how many there are."""
        holds_back = self._trainer.fit_loop._data_fetcher.length is None
        self._before_prefetch = (
            [each.state_dict() for each in self._loaders] if holds_back else None
        )

    @contextlib.contextmanager
    def after_batch(self, validates: bool) -> Iterator[None]:
        """Around the validation and whatever else follows a batch."""
        trainer = self._trainer
        if trainer.global_step != self._global_step:
            self._global_step, self._step = trainer.global_step, self._step + 1
            self.job.step(self._step)
        is_wanted = validates or self._loop._num_ready_batches_reached()
        if not is_wanted or (self._has_gradients_to_keep() and self._is_sharded()):
            yield
            return
        with self.job.evaluating() as metrics:
            yield
            if validates:
                metrics |= trainer.callback_metrics

    def finish(self) -> None:
        """Before `on_train_end`, in which callbacks may put other weights in the module."""
        self._is_finished = True
        self.job.finish(self._step)
