"""Reads what `torch.save` wrote, and runs no code that the file names."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch


class _Unknown:
    """Stands for an object of a class that is not known to be safe, such as a script's arguments.

    That is an error only if the entry that holds it is restored.
    """

    def __new__(cls, *_: Any) -> "_Unknown":
        return super().__new__(cls)

    def __setstate__(self, _: Any) -> None:
        pass


def _numpy_globals() -> list[Any]:
    """Those that make numbers and arrays, under their names in both NumPy 1 and NumPy 2."""
    makers: list[Any] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")
    named = [(each, f"{module}.{each.__name__}") for each in makers for module in modules]
    kinds = {type(np.dtype(code)) for code in "?bhilqBHILQefdFDU"}
    return [*named, np.ndarray, np.dtype, *kinds]


def _stand_in(name: str) -> Any:
    if name == "collections.defaultdict":
        return lambda *_: {}
    # Its dotted name is no real class's, so a restore never mistakes it for one.
    return type(name, (_Unknown,), {"__module__": name.rpartition(".")[0]})


def _with_names(value: Any) -> Any:
    """Puts each unknown object's class in its place, which a tree can hold by its name."""
    if isinstance(value, dict):
        for key, item in value.items():
            is_step = isinstance(item, np.integer) and key in ("step", "global_step")
            value[key] = int(item) if is_step else _with_names(item)
    elif type(value) in (list, tuple):
        return type(value)(map(_with_names, value))
    return type(value) if isinstance(value, _Unknown) else value


def load_safely(file: Path | io.BytesIO) -> Any:
    """The tensors of a file are mapped, so that only those in use are read."""
    if not zipfile.is_zipfile(file):
        raise ValueError("it is not a whole file of the format that torch has written since 1.6")

    def rewound() -> Path | io.BytesIO:
        return file if isinstance(file, Path) else io.BytesIO(file.getvalue())

    known = torch.serialization.get_safe_globals()
    try:
        torch.serialization.add_safe_globals(_numpy_globals())
        names = torch.serialization.get_unsafe_globals_in_checkpoint(rewound())
        torch.serialization.add_safe_globals([(_stand_in(name), name) for name in names])
        maps = isinstance(file, Path)
        return _with_names(torch.load(rewound(), map_location="cpu", weights_only=True, mmap=maps))
    finally:
        # torch's own context manager would also remove any of these that the script had added.
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(known)
