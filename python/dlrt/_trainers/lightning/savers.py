"""Each `ModelCheckpoint`, across a resume."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from dlrt._trainers.job import Job

_FIELDS = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


def _savers(trainer: Any) -> dict[str, Any]:
    return {each.state_key: each for each in trainer.callbacks if isinstance(each, ModelCheckpoint)}


def _files(saver: Any) -> list[str]:
    folder = Path(saver.dirpath)
    return [str(path.relative_to(folder)) for path in folder.rglob(f"*{saver.FILE_EXTENSION}")]


def capture(trainer: Any) -> dict[str, Any]:
    return {
        key: dict(fields={name: getattr(saver, name) for name in _FIELDS}, files=_files(saver))
        for key, saver in _savers(trainer).items()
    }


def restore(trainer: Any, saved: dict[str, Any], callback_states: dict[str, Any]) -> None:
    """Before they are given their own states, which they take only for their own folders."""
    for key, saver in _savers(trainer).items():
        if key in saved:
            vars(saver).update(saved[key]["fields"])
            if _is_another_version(saver.dirpath, old := callback_states[key]["dirpath"]):
                saver.dirpath = old


def _is_another_version(new: str, old: str) -> bool:
    """Whether they differ only in the number that a logger has chosen."""
    folders = (str(Path(path).absolute()) for path in (new, old))
    return len({re.sub(r"/version_\d+/", "/", f"{folder}/") for folder in folders}) == 1


def reuse_lost_names(trainer: Any, job: Job, saved: dict[str, Any]) -> None:
    """What steps wrote before a kill lost them is written again under the same name, and not as
    `last-v1.ckpt` beside a stale `last.ckpt`."""
    for key, saver in _savers(trainer).items():
        if key in saved:
            lost = job.as_on_rank_0(set(_files(saver)) - set(saved[key]["files"]))
            paths = {Path(saver.dirpath, name) for name in lost}
            saver.file_exists = functools.partial(_is_taken, saver.file_exists, paths)
            job.callback(delattr, saver, "file_exists")


def _is_taken(exists: Callable[[str, Any], bool], lost: set[Path], path: str, trainer: Any) -> bool:
    is_free = Path(path) in lost
    lost.discard(Path(path))
    return not is_free and exists(path, trainer)
