"""What Lightning keeps besides the module, the optimizers and the schedulers."""

from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, Timer
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.trainer import call

from dlrt._trainers.lightning import savers

_WEIGHTS = "the module's state_dict"


def _counters(loop: Any, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in vars(loop).items():
        if isinstance(value, _Loop):
            found |= _counters(value, f"{prefix}{name}.")
        elif name.endswith("progress"):
            found[prefix + name] = value
    return found


def _is_out_of_time(trainer: Any) -> bool:
    left = (each.time_remaining() for each in trainer.callbacks if isinstance(each, Timer))
    return any(seconds is not None and seconds <= 0 for seconds in left)


def _hooks_checkpoint(trainer: Any) -> dict[str, Any]:
    """A checkpoint as the hooks know it, with the module's and the optimizers' own tensors."""
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": trainer.lightning_module.state_dict(),
        "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
        "loops": {
            "fit_loop": {
                name: each.state_dict() for name, each in _counters(trainer.fit_loop).items()
            }
        },
        "hyper_parameters": dict(trainer.lightning_module.hparams),
    }


def _from_hooks(trainer: Any) -> dict[str, Any]:
    checkpoint = _hooks_checkpoint(trainer)
    weights = checkpoint["state_dict"]
    checkpoint["callbacks"] = call._call_callbacks_state_dict(trainer)
    call._call_callbacks_on_save_checkpoint(trainer, checkpoint)
    call._call_lightning_module_hook(trainer, "on_save_checkpoint", checkpoint)
    return {
        key: _WEIGHTS if value is weights else value
        for key, value in checkpoint.items()
        if key not in ("optimizer_states", "lr_schedulers", "loops", "hyper_parameters")
    }


def capture(trainer: Any) -> dict[str, Any]:
    loop, datamodule = trainer.fit_loop, trainer.datamodule
    return dict(
        counters={name: counter.state_dict() for name, counter in _counters(loop).items()},
        batches_that_stepped=loop.epoch_loop._batches_that_stepped,
        should_stop=trainer.should_stop,
        is_out_of_time=_is_out_of_time(trainer),
        precision=trainer.precision_plugin.state_dict(),
        datamodule=None if datamodule is None else datamodule.state_dict(),
        hooks=_from_hooks(trainer),
        savers=savers.capture(trainer),
        syncs_buffers=getattr(trainer.model, "require_forward_param_sync", None),
    )


def restore(trainer: Any, saved: dict[str, Any]) -> None:
    """It sets the loops' counters as they were, with none of Lightning's guesses at a restart."""
    loop = trainer.fit_loop
    for name, counter in _counters(loop).items():
        counter.load_state_dict(saved["counters"][name])
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()  # `ckpt_path` may have told them that they are restarting.
    loop.epoch_loop._batches_that_stepped = saved["batches_that_stepped"]
    if saved["precision"]:
        trainer.precision_plugin.load_state_dict(saved["precision"])
    if saved["datamodule"] and trainer.datamodule is not None:
        trainer.datamodule.load_state_dict(saved["datamodule"])
    if saved["syncs_buffers"] is not None and hasattr(trainer.model, "require_forward_param_sync"):
        trainer.model.require_forward_param_sync = saved["syncs_buffers"]

    checkpoint = _hooks_checkpoint(trainer)
    weights = checkpoint["state_dict"]
    for key, value in saved["hooks"].items():
        checkpoint[key] = weights if isinstance(value, str) and value == _WEIGHTS else value
    savers.restore(trainer, saved["savers"], checkpoint["callbacks"])
    for each in trainer.callbacks:
        if isinstance(each, StochasticWeightAveraging):  # Its last epoch sets that for its end.
            each._accumulate_grad_batches = trainer.accumulate_grad_batches
    call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
    call._call_callbacks_on_load_checkpoint(trainer, checkpoint)
    call._call_callbacks_load_state_dict(trainer, checkpoint)
    has_more_time = saved["is_out_of_time"] and not _is_out_of_time(trainer)
    trainer.should_stop = saved["should_stop"] and not has_more_time


def capture_gradients(trainer: Any) -> list[torch.Tensor | None]:
    return [parameter.grad for parameter in trainer.lightning_module.parameters()]


def restore_gradients(trainer: Any, gradients: list[torch.Tensor | None]) -> None:
    for parameter, gradient in zip(trainer.lightning_module.parameters(), gradients, strict=False):
        parameter.grad = None if gradient is None else gradient.to(parameter.device)
