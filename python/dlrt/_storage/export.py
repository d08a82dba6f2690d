"""`dlrt export`: a checkpoint as one file that loads with no dlrt."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._load import load_encoded, location
from dlrt._retention import Best
from dlrt._state import tree
from dlrt._storage.views import Result, size


def export(
    place: str, out: str, step: int | Best | None, only: list[str] | None, force: bool
) -> Result:
    out = location(out)
    is_remote, target = "://" in out, Path(out)
    folder = out.rpartition("/")[0]
    if target.suffix not in (".safetensors", ".pt", ".pth") or out.endswith("/"):
        raise ValueError(f"{out} must be the name of a file that ends in .safetensors or .pt")
    if not is_remote and not target.parent.is_dir():
        raise ValueError(f"{target.parent} is not a directory. Make it first.")
    if not force and (_C.has_object(folder, target.name) if is_remote else os.path.lexists(target)):
        raise ValueError(f"{out} already exists. To replace it, pass --force.")
    is_flat = target.suffix == ".safetensors"
    try:
        loaded = load_encoded(place, step, only or (["model"] if is_flat else None))
    except CheckpointError as error:
        hint = " Name one with --only." if 'has no "' in str(error) else ""
        raise CheckpointError(f"{error}{hint}") from None
    if subclass := tree.unknown_subclass(loaded["state"]):
        raise ValueError(
            f"it holds tensors of {subclass}, which only that library can make. In a program that "
            "has imported it, give torch.save what dlrt.load returns; or leave them out with "
            "--only."
        )
    state = tree.decode({name: _in_torch_form(each) for name, each in loaded["state"].items()})
    content = state
    if len(state) == 1 and (only or is_flat) and isinstance(next(iter(state.values())), dict):
        (content,) = state.values()

    target = target if is_remote else Path(os.path.realpath(target))  # Through a link.
    beside = None if is_remote else target.parent
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=beside) as scratch:
        file = Path(scratch) / target.name
        (_write_safetensors if is_flat else _write_torch)(content, file)
        facts = {"checkpoint": loaded["name"], "step": loaded["step"], "names": list(state)}
        facts |= {"out": out, "bytes": file.stat().st_size}
        if is_remote:
            _C.upload_file(file, folder)
        else:
            file.replace(target)
    what = ", ".join(state) if content is not state else f"a dict of {', '.join(state)}"
    return Result(facts, f"Wrote {what} from {loaded['name']} to {out} ({size(facts['bytes'])}).")


def _in_torch_form(state: Any) -> Any:
    optimizer = _C.OptimizerTree.of(state)
    return state if optimizer is None else optimizer.to_torch_form()


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list | tuple):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(item, f"{path}.{key}" if path else str(key))


def _write_safetensors(content: dict[Any, Any], file: Path) -> None:
    """A tied tensor is written under each of its names, so that a strict load finds them all."""
    leaves = list(_leaves(content, ""))
    tensors = [(name, leaf.to_dense()) for name, leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors:
        raise ValueError(
            "there is no tensor to export, and safetensors holds only tensors. Use .pt."
        )
    if others := [name for name, leaf in leaves if not isinstance(leaf, torch.Tensor)]:
        warnings.warn(
            f"{len(others)} value(s) that are not tensors, such as {others[0]}, are left out. "
            "A .pt file would hold them.",
            stacklevel=1,
        )
    _C.write_safetensors(file, tensors)


def _write_torch(content: dict[Any, Any], file: Path) -> None:
    with file.open("wb") as stream:
        torch.save(content, stream)
        stream.flush()
        os.fsync(stream.fileno())
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        warnings.warn(
            f"it holds {unsafe[0]}, so torch.load will need weights_only=False.", stacklevel=1
        )
