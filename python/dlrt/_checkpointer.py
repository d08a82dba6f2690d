"""`save`, `async_save` and `restore`: single checkpoints, with no manager."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dlrt import _C
from dlrt._async_save import AsyncSave, after_earlier_saves
from dlrt._load import location
from dlrt._state import adapt, ambient_generators
from dlrt._world import has_peers


def _checkpointer(call: str, path: str, distributed: bool | None) -> _C.Checkpointer:
    identity = path if "://" in path else Path(path).resolve()
    return _C.Checkpointer(
        ambient_generators(), has_peers(distributed, call, os.fsencode(identity))
    )


def save(
    state: Mapping[str, Any], path: str | os.PathLike[str], *, distributed: bool | None = None
) -> None:
    """Writes one atomic, checksummed checkpoint, and returns once it is durable.

    Args:
        state: By name, what a `CheckpointManager` takes, or plain values such as a `state_dict()`.
        path: The directory to write. An earlier checkpoint of `save` there is replaced whole.
            Anything else there is an error.
        distributed: In a job of several ranks, all must call this, with a path that they share.
            Pass False to save from this rank alone.
    """
    objects, where = adapt(state, takes_values=True), location(path)
    with after_earlier_saves():
        _checkpointer("dlrt.save call", where, distributed).save(objects, where)


def async_save(
    state: Mapping[str, Any], path: str | os.PathLike[str], *, distributed: bool | None = None
) -> AsyncSave:
    """As `save`, but returns once the state is copied, so that training can go on.

    The next `save`, `async_save`, `restore` or `load` first waits for it.

    Args:
        state: As for `save`.
        path: As for `save`.
        distributed: As for `save`.
    """
    objects, where = adapt(state, takes_values=True), location(path)
    with after_earlier_saves():
        native = _checkpointer("dlrt.async_save call", where, distributed)
        native.async_save(objects, where)
        return AsyncSave(native, Path(where).absolute())


def restore(
    state: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    random_state: bool = False,
    distributed: bool | None = None,
) -> None:
    """Verifies a checkpoint, and loads it into the objects of `state`.

    Args:
        state: By name, what to load; the checkpoint may hold more. An entry that cannot be changed
            in place, such as a number, is replaced in `state` itself.
        path: A checkpoint, or a run's newest, in a directory or on S3.
        strict: If False, loads what matches and warns of the rest.
        random_state: Whether the global generators of torch, NumPy and `random` are restored too.
        distributed: As for `save`.
    """
    objects, where = adapt(state, takes_values=True), location(path)
    with after_earlier_saves():
        native = _checkpointer("dlrt.restore call", where, distributed)
        native.restore(objects, where, bool(strict), bool(random_state))
