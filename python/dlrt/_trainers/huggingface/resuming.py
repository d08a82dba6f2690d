"""The mixin that makes a Trainer save with dlrt, and go on from the very place of a save."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import has_length

from dlrt._loader import DataLoader
from dlrt._loader.foreign import shield_workers_of
from dlrt._loader.resumable import Resumable, resume_mixture
from dlrt._log import logger
from dlrt._trainers.huggingface import progress
from dlrt._trainers.huggingface.model_files import ModelFiles, is_exportable
from dlrt._trainers.huggingface.own_checkpoints import MARK
from dlrt._trainers.job import Job, samples_in
from dlrt._trainers.options import Options, local_directory

_AFTER_STEP, _AFTER_EPOCH, _FINISHED = "step", "epoch", "finished"
_RESTORED = "dlrt's checkpoint"
"""Stands where the Trainer expects the path of a checkpoint."""


@dataclass
class _Place:
    """Where in its loop the Trainer is."""

    phase: str = _AFTER_STEP
    epoch: int = 0
    updates: int = 0
    """In this epoch."""
    grad_norm: Any = None
    learning_rate: float | None = None


@dataclass
class _Loop:
    job: Job
    place: _Place = field(default_factory=_Place)
    loader: Any = None
    batches: Any = None
    prepared: Any = None
    step: int = 0
    """The last that the manager has heard of."""
    saved: dict[str, Any] | None = None
    """What was restored, until the loop has got there."""
    began: float = field(default_factory=time.time)
    """As if no job had been interrupted."""
    loss: Any = 0
    metrics: dict[str, Any] = field(default_factory=dict)


class Resuming(Trainer):
    dlrt_options: Options
    _dlrt: _Loop

    @property
    def dlrt_job(self) -> Job:
        return self._dlrt.job

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        directory = local_directory("output_dir", self.args.output_dir or ".")
        with Job(directory, self.dlrt_options) as job:
            self._dlrt = _Loop(job)
            job.callback(delattr, self, "_dlrt")
            return super()._inner_training_loop(*args, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._dlrt.loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, updates_an_epoch: int, epochs: int, source: Any, trial: Any
    ) -> tuple[int, int]:
        """It prepares the model ahead of its turn, since the restore says where the loop starts."""
        loop = self._dlrt
        has_checkpoint = loop.job.has_checkpoint()
        source = None if has_checkpoint else source
        start = super()._init_training_state(max_steps, updates_an_epoch, epochs, source, trial)
        self.state.stateful_callbacks[MARK] = {}  # type: ignore[index, call-overload]
        model, loader = super()._prepare_for_training(max_steps, loop.loader, source)  # type: ignore[no-untyped-call]
        loop.loader = Resumable(loader, DataLoader.from_torch(loader))
        loop.prepared = model, loop.loader
        loop.job.open(self._dlrt_state(model), self._dlrt_capture, ["checkpoint-*", "runs"])
        loop.saved = loop.job.restore() if has_checkpoint else None
        if loop.saved is not None:
            progress.restore_state(self, loop.saved)
            start = self._dlrt_find_place(loop.saved, updates_an_epoch), 0
        loop.step = self.state.global_step
        return start

    def _prepare_for_training(self, *args: Any, **options: Any) -> Any:
        return self._dlrt.prepared

    def _dlrt_state(self, model: Any) -> dict[str, Any]:
        state = dict(model=model, optimizer=self.optimizer, scheduler=self.lr_scheduler)
        if self.accelerator.scaler is not None:
            state["scaler"] = self.accelerator.scaler
        if getattr(self.args, "sync_ref_model", False):  # TRL then trains that too.
            state["ref_model"] = self.ref_model  # type: ignore[attr-defined]
        inner = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if is_exportable(inner):
            state["huggingface"] = ModelFiles(inner, self.processing_class)
        return state

    def _dlrt_batching(self) -> list[int | None]:
        loader = self._dlrt.loader
        length = len(loader) if has_length(loader) else None
        accumulation = self.args.gradient_accumulation_steps
        return [self.args.world_size, self._train_batch_size, accumulation, length]

    def _dlrt_capture(self) -> dict[str, Any]:
        loop = self._dlrt
        return progress.capture(self) | dict(
            place=vars(loop.place),
            loader=loop.loader.loader.state_dict(),
            batches_to_skip=loop.loader.batches_to_skip,
            batching=self._dlrt_batching(),
            seconds=time.time() - loop.began,
        )

    def _dlrt_find_place(self, saved: dict[str, Any], updates_an_epoch: int) -> int:
        """Returns the epoch."""
        loop = self._dlrt
        place = loop.place = _Place(**saved["place"])
        loop.began -= saved["seconds"]
        if saved["batching"] == self._dlrt_batching():
            loop.loader.loader.load_state_dict(saved["loader"])
            loop.loader.batches_to_skip = saved["batches_to_skip"]
            return place.epoch
        logger.info(
            "the number of ranks, the batch size or the dataset has changed, so the place in the "
            "data is worked out from the step"
        )
        place.epoch, updates = divmod(self.state.global_step - 1, updates_an_epoch)
        place.updates = updates + 1
        if place.updates < updates_an_epoch:
            loop.loader.batches_to_skip = place.updates * self.args.gradient_accumulation_steps
            place.phase = _FINISHED if place.phase == _AFTER_EPOCH else place.phase
        epoch, skipped = (
            place.epoch + place.updates // updates_an_epoch,
            loop.loader.batches_to_skip,
        )
        if resume_mixture(loop.loader.loader, saved["loader"], epoch, skipped):
            loop.loader.batches_to_skip = 0
        return place.epoch

    def _run_epoch(self, **arguments: Any) -> None:  # type: ignore[override]
        loop, accumulation = self._dlrt, self.args.gradient_accumulation_steps
        saved, loop.saved = loop.saved, None
        if saved is None:
            is_first = arguments["epoch"] == arguments["epochs_trained"]
            updates = arguments["steps_trained_in_current_epoch"] // accumulation if is_first else 0
            loop.place = _Place(epoch=arguments["epoch"], updates=updates)
            loop.loader.batches_to_skip = updates * accumulation
            return self._dlrt_run_epoch(arguments)

        place = loop.place
        progress.restore_loop(self, saved)
        loop.job.resume()
        if place.phase != _FINISHED:
            names = ("model", "trial", "epoch", "ignore_keys_for_eval")
            given = [arguments[name] for name in names]
            tail = self._tr_loss, place.grad_norm, *given, loop.began, place.learning_rate
            self._dlrt_finish_step(*tail)
        progress.forget_lost_best(self)
        is_epoch_over = place.updates >= arguments["num_update_steps_per_epoch"]
        if place.phase == _AFTER_EPOCH or (
            place.phase == _FINISHED and (is_epoch_over or self.control.should_training_stop)
        ):
            return None
        resumed = dict(
            resume_from_checkpoint=_RESTORED,
            steps_trained_in_current_epoch=place.updates * accumulation,
        )
        # It may have been asked not to skip, which here takes no time.
        ignores, self.args.ignore_data_skip = self.args.ignore_data_skip, False
        try:
            return self._dlrt_run_epoch(arguments | resumed)
        finally:
            self.args.ignore_data_skip = ignores

    def _dlrt_run_epoch(self, arguments: dict[str, Any]) -> None:
        """The Trainer is given an empty loader, since it would make another one to skip batches."""
        loop = self._dlrt
        loop.loader.set_epoch(arguments["epoch"])
        loop.batches = iter(loop.loader)
        nothing: Any = []
        empty = torch.utils.data.DataLoader(nothing, generator=torch.Generator())
        super()._run_epoch(**arguments | dict(train_dataloader=empty))  # type: ignore[no-untyped-call]

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint != _RESTORED:
            super()._load_rng_state(checkpoint)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """The Trainer looks at whether to stop only after a step."""
        self.control.should_training_stop |= self.state.global_step >= self.state.max_steps
        if self.control.should_training_stop or self.control.should_epoch_stop:
            return [], None
        return super().get_batch_samples(self._dlrt.batches, num_batches, device)

    def training_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        loss = super().training_step(model, inputs, *args, **options)
        if meter := self._dlrt.job.meter:
            self._dlrt.loss += loss
            meter.record(samples=samples_in(inputs))
        return loss

    def _maybe_log_save_evaluate(
        self,
        loss: Any,
        grad_norm: Any,
        model: Any,
        trial: Any,
        epoch: Any,
        ignored: Any,
        start_time: float,
        learning_rate: float | None = None,
    ) -> None:
        """The Trainer calls it after each step, and again after each epoch."""
        loop, place = self._dlrt, self._dlrt.place
        if grad_norm is not None or learning_rate is not None:
            place.grad_norm, place.learning_rate = grad_norm, learning_rate
        has_stepped, loop.step = self.state.global_step > loop.step, self.state.global_step
        place.phase = _AFTER_STEP if has_stepped else _AFTER_EPOCH
        if has_stepped:
            place.updates += 1
            if loop.job.meter:
                loop.job.meter.record(loss=loop.loss)
                loop.loss = 0
            loop.job.step(loop.step)
        self._dlrt_finish_step(
            loss, place.grad_norm, model, trial, epoch, ignored, loop.began, place.learning_rate
        )

    def _dlrt_finish_step(self, *arguments: Any) -> None:
        if not self.control.should_evaluate and not self.control.should_save:
            return super()._maybe_log_save_evaluate(*arguments)
        with self._dlrt.job.evaluating() as self._dlrt.metrics:
            return super()._maybe_log_save_evaluate(*arguments)

    def _evaluate(self, *args: Any, **options: Any) -> Any:
        if self._dlrt.saved is not None:
            return {}  # That is `eval_on_start`, and the run has started long since.
        metrics = super()._evaluate(*args, **options)
        timings = ("runtime", "_per_second", "_time", "epoch")
        self._dlrt.metrics |= {k: v for k, v in metrics.items() if not k.endswith(timings)}
        return metrics

    def get_eval_dataloader(self, *args: Any, **options: Any) -> Any:
        shield_workers_of(loader := super().get_eval_dataloader(*args, **options))
        return loader

    def _finalize_training(self, trial: Any, samples: Any, start_time: float) -> Any:
        """It saves before the Trainer loads the best model."""
        loop = self._dlrt
        if loop.saved is not None:  # The arguments now ask for fewer epochs than have been run.
            progress.restore_loop(self, loop.saved)
            progress.forget_lost_best(self)
        loop.place.phase = _FINISHED
        loop.job.finish(self.state.global_step)
        return super()._finalize_training(trial, samples, loop.began)  # type: ignore[no-untyped-call]
