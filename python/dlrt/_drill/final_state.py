"""What a finished run left behind, as a tree that can be compared."""

from pathlib import Path
from typing import Any

import torch

from dlrt import _C
from dlrt._state import tree

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".bin")


def newest_checkpoints(directory: Path) -> dict[str, Any]:
    """The newest checkpoint of each run under `directory`, by the run's relative path."""
    runs = sorted({manifest.parent.parent for manifest in directory.rglob("step-*/manifest.json")})
    return {str(run.relative_to(directory)): _C.read_checkpoint(run) for run in runs}


def last_torch_file(directory: Path) -> Path | None:
    """The file that torch.save wrote last, relative to `directory`."""
    files = [path for path in directory.rglob("*") if path.suffix in _TORCH_SUFFIXES]
    last = max(filter(Path.is_file, files), key=lambda path: path.stat().st_mtime_ns, default=None)
    return None if last is None else last.relative_to(directory)


def torch_file(path: Path) -> Any:
    if not path.exists():
        return "no file"
    # The user's own script has just written it, so its pickle is as trusted as the script.
    return tree.encode(torch.load(path, map_location="cpu", weights_only=False), path.name)


def count_tensors(state: Any) -> int:
    if isinstance(state, dict):
        return sum(map(count_tensors, state.values()))
    if isinstance(state, list | tuple):
        return sum(map(count_tensors, state))
    return int(isinstance(state, torch.Tensor))
