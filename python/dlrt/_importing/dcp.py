"""Reads a folder of `torch.distributed.checkpoint`, one box of one tensor at a time."""

import dataclasses
import enum
import io
import pickle
from pathlib import Path
from typing import Any

import torch

from dlrt._errors import CheckpointError
from dlrt._importing.pickles import load_safely

_DCP = "torch.distributed.checkpoint"


class _MetadataUnpickler(pickle.Unpickler):
    """Makes DCP's own records and nothing else, so that a folder cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return lambda *_: None  # Where it was saved, which does not matter.
        if module in ("torch", "torch.serialization") or module.startswith(f"{_DCP}."):
            found = super().find_class(module, name) if name.isidentifier() else None
            is_record = isinstance(found, type) and (
                dataclasses.is_dataclass(found) or issubclass(found, enum.Enum)
            )
            is_torchs = isinstance(found, torch.dtype) or name in ("Size", "_get_layout")
            if is_torchs or (is_record and found.__module__.startswith(f"{_DCP}.")):
                return found
        raise pickle.UnpicklingError(f"its .metadata names {module}.{name}, which is not DCP's")


class _Destination:
    """The part of DCP's `LoadPlanner` that a reader calls."""

    def __init__(self, box: torch.Tensor | None = None) -> None:
        self.box: Any = box
        self.values: dict[str, Any] = {}

    def resolve_tensor(self, item: Any) -> torch.Tensor:
        part: torch.Tensor = self.box
        for dim, (start, length) in enumerate(zip(item.dest_offsets, item.lengths, strict=True)):
            part = part.narrow(dim, start, length)
        return part

    def commit_tensor(self, item: Any, tensor: torch.Tensor) -> None:
        pass

    def load_bytes(self, item: Any, value: io.BytesIO) -> None:
        self.values[item.dest_index.fqn] = load_safely(value)


def _with_lists(node: Any) -> Any:
    """In DCP's paths, a number is a position in a list."""
    if not isinstance(node, _Branch):
        return node
    if node and all(isinstance(key, int) for key in node):
        return [_with_lists(node.get(index, {})) for index in range(max(node) + 1)]
    return {key: _with_lists(value) for key, value in node.items()}


class _Branch(dict[Any, Any]):
    """A level of DCP's paths, as opposed to a dict that was saved as one value."""


class DcpFolder:
    def __init__(self, path: Path) -> None:
        # Importing DCP takes a second, so it waits until it is needed.
        from torch.distributed.checkpoint.filesystem import FileSystemReader

        self._path = path
        with (path / ".metadata").open("rb") as file:
            self._metadata = _MetadataUnpickler(file).load()
        self._reader: Any = FileSystemReader(path)
        self._reader.set_up_storage_reader(self._metadata, True)
        self._keys: dict[torch.Tensor, str] = {}

    def _read(self, items: list[Any], into: _Destination) -> _Destination:
        from torch.distributed.checkpoint.planner import LoadPlan

        self._reader.read_data(LoadPlan(items), into).wait()
        return into

    def outline(self) -> Any:
        """What was saved, in its nesting, with the tensors on the meta device."""
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

        values, items, zero = {}, [], torch.Size([0])
        for key, entry in self._metadata.state_dict_metadata.items():
            if hasattr(entry, "size"):
                values[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
                self._keys[values[key]] = key
            else:
                index = MetadataIndex(key)
                items.append(ReadItem(LoadItemType.BYTE_IO, index, zero, index, zero, zero))
        values |= self._read(items, _Destination()).values
        root = _Branch()
        for key in self._metadata.state_dict_metadata:
            *parents, last = (self._metadata.planner_data or {}).get(key, (key,))
            node = root
            for parent in parents:
                node = node.setdefault(parent, _Branch())
            node[last] = values[key]
        return _with_lists(root)

    def read_box(self, whole: torch.Tensor, offset: list[int], shape: list[int]) -> torch.Tensor:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        key, box = self._keys[whole], torch.empty(shape, dtype=whole.dtype, device="cpu")
        wanted = [ChunkStorageMetadata(torch.Size(offset), torch.Size(shape))]
        items = create_read_items_for_chunk_list(
            key, self._metadata.state_dict_metadata[key], wanted
        )
        try:
            if sum(item.lengths.numel() for item in items) < box.numel():
                raise ValueError("a part of it was never saved")
            self._read(items, _Destination(box))
        except Exception as error:
            raise CheckpointError(
                f"cannot read {key} from {self._path}: {error}\n  The state may be partly loaded. "
                "Copy the whole folder again, from every node that wrote a part of it."
            ) from error
        return box
