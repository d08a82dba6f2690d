"""What the Trainer keeps besides the model, the optimizer and the scheduler."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

from accelerate.utils import send_to_device
from transformers.integrations.integration_utils import TensorBoardCallback
from transformers.trainer_callback import ExportableState

_RUN_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
)
"""Of `TrainerState`. The others follow from the arguments, which may have changed."""
_SUMS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
    "current_flos",
)

_OF_TRL = ("_step", "_buffered_inputs", "_total_train_tokens")
"""TRL's trainers keep completions for several steps, and sums for their logs."""


def _stateful_callbacks(trainer: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            name = type(callback).__name__
            while name in found:
                name += "+"
            found[name] = callback
    return found


def _tensorboard(trainer: Any) -> Any:
    callbacks = trainer.callback_handler.callbacks
    return next((each for each in callbacks if isinstance(each, TensorBoardCallback)), None)


def _trl_metrics(trainer: Any) -> dict[str, Any]:
    metrics = getattr(trainer, "_metrics", None)
    return metrics if isinstance(metrics, dict) and metrics.keys() == {"train", "eval"} else {}


def _absolute(path: str | None) -> str | None:
    return path and str(Path(path).absolute())


def capture(trainer: Any) -> dict[str, Any]:
    state, callbacks = trainer.state, _stateful_callbacks(trainer).items()
    return dict(
        state={name: getattr(state, name) for name in _RUN_FIELDS},
        log_history=json.dumps(state.log_history, default=lambda value: value.tolist()),
        best_model_checkpoint=_absolute(state.best_model_checkpoint),
        reached_max_steps=state.global_step >= state.max_steps,
        control=dataclasses.asdict(trainer.control),
        callbacks={name: each.state().get("attributes", {}) for name, each in callbacks},
        sums={name: getattr(trainer, name, 0) for name in _SUMS},
        trl={name: vars(trainer)[name] for name in _OF_TRL if name in vars(trainer)},
        trl_metrics={mode: dict(values) for mode, values in _trl_metrics(trainer).items()},
        is_training=trainer.model.training,
        loss=getattr(trainer, "_tr_loss", None),
        tensorboard=_absolute(getattr(_tensorboard(trainer), "logging_dir", None)),
    )


def restore_state(trainer: Any, saved: dict[str, Any]) -> None:
    """Before the callbacks hear that training begins."""
    state = trainer.state
    vars(state).update(saved["state"], log_history=json.loads(saved["log_history"]))
    if saved["best_model_checkpoint"]:
        # As the Trainer spells it, or its rotation would not know to spare it.
        name = Path(saved["best_model_checkpoint"]).name
        state.best_model_checkpoint = str(Path(trainer.args.output_dir, name))
    board = _tensorboard(trainer)
    if board and saved["tensorboard"] and board.tb_writer is None and state.is_world_process_zero:
        board.logging_dir = board.logging_dir or saved["tensorboard"]
        board.tb_writer = board._SummaryWriter(board.logging_dir, purge_step=state.global_step)
        for logs in state.log_history:
            if logs["step"] == state.global_step:
                values = {name: value for name, value in logs.items() if name != "step"}
                board.on_log(trainer.args, state, trainer.control, values)


def forget_lost_best(trainer: Any) -> None:
    """After a notice, dlrt's checkpoint is uploaded first, and the time may then run out."""
    state = trainer.state
    folder = state.best_model_checkpoint
    is_lost = bool(folder) and not any(Path(folder).glob("**/*model*"))
    if trainer.dlrt_job.as_on_rank_0(is_lost):
        warnings.warn(
            f"the best model so far, {folder}, has been lost. The best of the evaluations that are "
            "still to come takes its place.",
            stacklevel=1,
        )
        state.best_model_checkpoint = state.best_metric = state.best_global_step = None


def restore_loop(trainer: Any, saved: dict[str, Any]) -> None:
    """Once the Trainer and the callbacks have reset what they reset."""
    vars(trainer).update(saved["sums"])
    vars(trainer).update(send_to_device(saved["trl"], trainer.args.device))
    for mode, values in _trl_metrics(trainer).items():
        values.update(saved["trl_metrics"].get(mode, {}))
    trainer.model.train(saved["is_training"])  # TRL goes by that in what it logs.
    trainer._tr_loss.copy_(saved["loss"])
    for name, callback in _stateful_callbacks(trainer).items():
        for attribute, value in saved["callbacks"].get(name, {}).items():
            setattr(callback, attribute, value)
    control, state = trainer.control, trainer.state
    vars(control).update(saved["control"])
    has_stopped_early = control.should_training_stop and not saved["reached_max_steps"]
    control.should_training_stop = has_stopped_early or state.global_step >= state.max_steps
