"""What `self.log` has gathered, and the loggers' files, across a resume."""

import csv
import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

_FLAGS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_NEW_VERSIONS_FILES = {"hparams.yaml", "config.yaml"}


def capture(trainer: Any) -> dict[str, Any]:
    loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    for logger in trainer.loggers if trainer.is_global_zero else ():  # For the mirror to find.
        if isinstance(logger, CSVLogger):
            logger.save()
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.flush()
    was_logged = connector._first_loop_iter is not None and connector.should_update_logs
    was_logged = was_logged and not loop._should_accumulate()
    return dict(
        results=[_capture_result(each) for each in loop._results.values() if not each.has_reset],
        callback_metrics=dict(connector._callback_metrics),
        this_step=loop._results.metrics(on_step=True)["log"] if was_logged else {},
        first_loop_iter=connector._first_loop_iter,
        versions=[_version(logger) for logger in trainer.loggers],
    )


def _version(logger: Any) -> int | None:
    is_numbered = isinstance(logger, CSVLogger | TensorBoardLogger)
    return logger.version if is_numbered and isinstance(logger.version, int) else None


def _capture_result(result: Any) -> dict[str, Any]:
    meta = result.meta
    options = {name: getattr(meta, name) for name in ("fx", "name", "metric_attribute", *_FLAGS)}
    options |= dict(
        reduce_fx=meta.reduce_fx.__name__,
        sync_dist=meta.sync.should,
        rank_zero_only=meta.sync.rank_zero_only,
    )
    sums = ("value", "cumulated_batch_size", "_forward_cache") if result.is_tensor else ()
    return dict(
        options=options,
        # Lightning refuses a second call with other options, and a group cannot be saved.
        is_restorable=meta.sync.group is None,
        sums={name: getattr(result, name) for name in sums if hasattr(result, name)},
    )


def restore_metrics(trainer: Any, saved: dict[str, Any]) -> None:
    connector, results = trainer._logger_connector, trainer.fit_loop.epoch_loop._results
    module = trainer.lightning_module

    def here(tensors: dict[str, Any]) -> dict[str, Any]:
        return {
            name: each.to(module.device) if isinstance(each, torch.Tensor) else each
            for name, each in tensors.items()
        }

    for each in saved["results"]:
        options, sums = each["options"], here(each["sums"])
        if not each["is_restorable"]:
            continue
        # A metric of torchmetrics has its state in the module.
        value = sums["value"] if sums else module.get_submodule(options["metric_attribute"])
        results.log(**options, value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce)
        vars(results[f"{options['fx']}.{options['name']}"]).update(sums)
    connector._callback_metrics.update(here(saved["callback_metrics"]))
    connector._first_loop_iter = saved["first_loop_iter"]


def continue_logs(trainer: Any, saved: dict[str, Any], is_finished: bool) -> None:
    """Has the loggers go on in the run's first `version_N`, without the steps that were lost."""
    step = trainer.fit_loop.epoch_loop._batches_that_stepped
    for logger, version in zip(trainer.loggers, saved["versions"], strict=False):
        if not trainer.is_global_zero or not isinstance(logger, CSVLogger | TensorBoardLogger):
            continue
        fresh = Path(logger.log_dir)
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.close()
            logger._kwargs["purge_step"] = step
        if version is not None and _version(logger) not in (None, version):
            _discard(fresh)
            logger._version = version
        logger._experiment = None
        if isinstance(logger, CSVLogger):
            _reopen(logger, step)
        if saved["this_step"] and not is_finished:
            values = {name: float(value) for name, value in saved["this_step"].items()}
            logger.log_metrics(values | dict(epoch=trainer.current_epoch), step)


def _discard(version: Path) -> None:
    """What Lightning made for this job, before it was known that it resumes."""
    for events in version.glob(f"events.out.tfevents.*.{os.getpid()}.*"):
        events.unlink()
    if version.is_dir() and {path.name for path in version.iterdir()} <= _NEW_VERSIONS_FILES:
        for path in version.iterdir():
            path.unlink()
        version.rmdir()


def _reopen(logger: Any, step: int) -> None:
    """Lightning's writer would delete the file that it finds."""
    folder = Path(logger.log_dir)
    file, rows = folder / "metrics.csv", list[dict[str, str]]()
    # The mirror's copy is beside it if this job has logged before `fit`.
    for copy in folder.glob("metrics.csv.job-*"):
        if not file.exists() or copy.stat().st_size > file.stat().st_size:
            copy.replace(file)
    if file.exists():
        with file.open(newline="") as stream:
            # A kill may have cut the last row short.
            rows = [row for row in csv.DictReader(stream) if None not in row.values()]
    version, logger._version = logger._version, f".opening-{os.getpid()}"
    writer = logger.experiment
    Path(writer.log_dir).rmdir()
    logger._version, writer.log_dir = version, str(folder)
    folder.mkdir(parents=True, exist_ok=True)
    writer.metrics_file_path = str(scratch := folder / ".metrics.csv")
    scratch.unlink(missing_ok=True)
    writer.metrics = [row for row in rows if row["step"] and float(row["step"]) < step]
    writer.save()
    if scratch.exists():
        scratch.replace(file)
    else:
        file.unlink(missing_ok=True)
    writer.metrics_file_path = str(file)
