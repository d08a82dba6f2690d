"""What a finished run left behind, as a tree that can be compared."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dlrt import _C
from dlrt._state import tree
from dlrt._trainers.job import PROGRESS

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".safetensors")


def newest_checkpoints(directory: Path) -> dict[str, Any]:
    """The newest checkpoint of each run under `directory`, by the run's relative path."""
    runs = sorted({manifest.parent.parent for manifest in directory.rglob("step-*/manifest.json")})
    found = {str(run.relative_to(directory)): _C.read_checkpoint(run) for run in runs}
    for checkpoint in found.values():
        # A trainer's records hold times and paths. Each rank has its own, among its other values.
        if checkpoint["state"].pop(PROGRESS, None) is not None:
            checkpoint["state"].pop("huggingface", None)
            checkpoint.pop("ranks", None)
    return found


def last_weights_files(directory: Path) -> list[Path]:
    """For a script with no manager: the last file with weights that it wrote, and those beside it
    whose names have no number. All are relative to `directory`."""
    files = [path for path in directory.rglob("*") if path.suffix in _WEIGHTS_SUFFIXES]
    files = sorted(filter(Path.is_file, files), key=lambda path: -path.stat().st_mtime_ns)
    last = next((path for path in files if count_weights(weights_file(path))), None)
    if last is None:
        return []
    beside = (path for path in files if path.parent == last.parent and _is_part_of_last(path))
    chosen = {last, *(path for path in beside if count_weights(weights_file(path)))}
    return sorted(path.relative_to(directory) for path in chosen)


def _is_part_of_last(path: Path) -> bool:
    """A number is usually a step's, and an interrupted run saves at other steps."""
    return "-of-" in path.name or not any(map(str.isdigit, path.stem))


def weights_file(path: Path) -> Any:
    if not path.exists():
        return "no file"
    if path.suffix == ".safetensors":
        return _safetensors(path)
    try:
        # The user's own script has just written it, so its pickle is as trusted as the script.
        content = torch.load(path, map_location="cpu", weights_only=False)
        return tree.encode(
            content.state_dict() if isinstance(content, torch.nn.Module) else content, path.name
        )
    except Exception as error:
        return f"unreadable ({type(error).__name__}: {error})"


def _safetensors(path: Path) -> dict[str, torch.Tensor]:
    from safetensors.torch import load_file  # The script has written the file with it.

    return load_file(path)


def _tensors(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _tensors(item)


def count_tensors(state: Any) -> int:
    return sum(1 for _ in _tensors(state))


def count_weights(state: Any) -> int:
    """Of the tensors that could be a model's, which a counter or a generator's state could not."""
    return sum(
        (each.is_floating_point() or each.is_complex()) and each.dim() > 0
        for each in _tensors(state)
    )


def has_model(checkpoints: dict[str, Any]) -> bool:
    """An optimizer's moments are no model."""
    entries = (entry for run in checkpoints.values() for entry in run["state"].values())
    return any(count_weights(each) and _C.OptimizerTree.of(each) is None for each in entries)


def describe(state: dict[str, Any], are_files: bool) -> str:
    if are_files:
        names = list(state)
    else:
        names = [
            name if run == "." else f"{run}/{name}" for run in state for name in state[run]["state"]
        ]
    return f"{', '.join(names)} ({count_tensors(state)} tensors)"
