"""`dlrt.load`: a checkpoint's values, with no objects to load them into."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dlrt import _C
from dlrt._async_save import after_earlier_saves
from dlrt._checks import as_int
from dlrt._retention import Best
from dlrt._state import tree


def load(
    path: str | os.PathLike[str],
    step: int | Best | None = None,
    *,
    only: Iterable[str] | None = None,
) -> dict[str, Any]:
    """Reads a checkpoint, verifies it, and returns its values on the CPU.

    Args:
        path: A checkpoint or a run, in a directory or on S3.
        step: For a run, the step to read, or the best by `dlrt.Best("loss")`. The default is the
            newest checkpoint that is not damaged.
        only: One name or several, of what to read: an entry such as "model", a tensor such as
            "model/head.weight", or a submodule such as "model/head". The nesting is kept.

    Returns:
        A dict of each entry's state, by its name.
    """
    with after_earlier_saves():
        pass
    state: dict[str, Any] = tree.decode(load_encoded(path, step, only)["state"])
    return state


def load_encoded(
    path: str | os.PathLike[str], step: int | Best | None = None, only: Iterable[str] | None = None
) -> Any:
    if isinstance(step, Best):
        return _C.load(location(path), None, step._native(), name_list(only))
    if isinstance(step, str):
        raise ValueError(f'step must be a number or like dlrt.Best("loss"), not {step!r}')
    return _C.load(location(path), as_int("step", step), None, name_list(only))


def location(path: str | os.PathLike[str]) -> str:
    text = os.fsdecode(path)
    if text.startswith("s3:/") and not text.startswith("s3://"):
        raise ValueError(
            f"{text} has lost a slash, which pathlib.Path does to URLs. Pass s3://… as a string."
        )
    return str(Path(text).expanduser()) if text.startswith("~") else text


def name_list(only: Iterable[str] | None) -> list[str] | None:
    return None if only is None else [only] if isinstance(only, str) else list(only)
