"""What people use today, each made durable, and each touching every byte that it loads."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint

from dlrt._bench.measure import make_durable
from dlrt._bench.workload import Workload

dcp: Any = torch.distributed.checkpoint


@dataclass(frozen=True)
class Peer:
    name: str
    save: Callable[[Workload, Path], Callable[[], object] | None]
    """Returns a function that waits until it is durable, or None if it is already."""
    load: Callable[[Workload, torch.optim.Optimizer, Path], None] | None


def state_dicts(work: Workload) -> dict[str, Any]:
    return {name: value.state_dict() for name, value in work.state().items()}


def _torch_save(work: Workload, directory: Path) -> None:
    torch.save(state_dicts(work), directory / "state.pt")
    make_durable(directory)


def _torch_load(work: Workload, optimizer: torch.optim.Optimizer, directory: Path) -> None:
    state = torch.load(directory / "state.pt", weights_only=True)
    work.model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


def _safetensors_save(work: Workload, directory: Path) -> None:
    from safetensors.torch import save_file

    moments = work.optimizer.state_dict()["state"]
    flat = {f"{i}/{key}": value for i, entry in moments.items() for key, value in entry.items()}
    save_file(work.model.state_dict(), directory / "model.safetensors")
    save_file(flat, directory / "optimizer.safetensors")
    make_durable(directory)


def _safetensors_load(work: Workload, optimizer: torch.optim.Optimizer, directory: Path) -> None:
    from safetensors.torch import load_file

    work.model.load_state_dict(load_file(directory / "model.safetensors"))
    state = optimizer.state_dict()
    for name, value in load_file(directory / "optimizer.safetensors").items():
        number, key = name.split("/")
        value.sum()  # It is only mapped until it is read.
        state["state"].setdefault(int(number), {})[key] = value
    optimizer.load_state_dict(state)


def _dcp_save(work: Workload, directory: Path) -> None:
    dcp.save(state_dicts(work), storage_writer=dcp.FileSystemWriter(directory, sync_files=True))


def _dcp_async_save(work: Workload, directory: Path) -> Callable[[], object]:
    writer = dcp.FileSystemWriter(directory, sync_files=True)
    wait: Callable[[], object] = dcp.async_save(state_dicts(work), storage_writer=writer).result
    return wait


def _dcp_load(work: Workload, _: torch.optim.Optimizer, directory: Path) -> None:
    # DCP loads in place, so it is given the optimizer whose state already exists.
    dcp.load(state_dicts(work), checkpoint_id=directory)


def peers() -> list[Peer]:
    found = [Peer("torch.save", _torch_save, _torch_load)]
    if importlib.util.find_spec("safetensors"):
        found.append(Peer("safetensors", _safetensors_save, _safetensors_load))
    else:
        print("safetensors is not installed, and is left out.")
    return [
        *found,
        Peer("DCP save", _dcp_save, _dcp_load),
        Peer("DCP async_save", _dcp_async_save, None),
    ]
