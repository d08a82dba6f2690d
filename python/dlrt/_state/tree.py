"""Between Python's values and the few kinds that C++ stores.

An encoded tree holds None, bool, int, float, str, tensors, lists and dicts as they are, and any
other type as a tuple `(tag, *items)`. docs/format.md lists the tags.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dlrt._errors import CheckpointError
from dlrt._state import shards

_MAX_DEPTH = 30  # Each level takes at most two of the 64 that C++ allows.
_MAX_INLINE_BYTES = 1024
_AS_THEY_ARE = {type(None), bool, float, torch.Tensor, torch.nn.Parameter}
_SEQUENCES: dict[type, str] = {tuple: "tuple", torch.Size: "torch.Size"}
_SETS: dict[type, str] = {set: "set", frozenset: "frozenset"}
_MAPPINGS: dict[type, str] = {OrderedDict: "OrderedDict", Counter: "Counter"}
_TORCH_CAN_HOLD = {np.dtype(code) for code in "?bBhHiIlLefdFD"}


class _Refusal(Exception):
    """Gathers its path on the way up, so that the usual case builds no path at all."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[object] = []


def encode(value: Any, name: str) -> Any:
    try:
        return _encode(value, 0)
    except _Refusal as refusal:
        path = "/".join(map(str, [name, *reversed(refusal.path)]))
        raise CheckpointError(f"cannot save {path}: {refusal.reason}") from None


def _child(key: object, value: Any, depth: int) -> Any:
    kind = type(value)
    if (kind is str and value.isascii()) or (kind is torch.Tensor and not value.is_sparse):
        return value  # Nearly all of a large state, and the trainer is waiting.
    if depth >= _MAX_DEPTH:
        raise _Refusal(f"it contains itself, or is nested over {_MAX_DEPTH} deep. Flatten it.")
    try:
        return _encode(value, depth + 1)
    except _Refusal as refusal:
        refusal.path.append(key)
        raise


def _encode(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is torch.Tensor and value.is_sparse:
        parts = value._indices(), value._values(), list(value.shape), value.is_coalesced()
        return ("sparse", *parts)
    if kind in _AS_THEY_ARE:
        return value
    if kind is str:
        return value if value.isascii() else _encode_text(value)
    if kind is int:
        return value if -(2**63) <= value < 2**63 else ("int", hex(value))
    if kind is dict or kind in _MAPPINGS:
        entries = {_child(k, k, depth): _child(k, v, depth) for k, v in value.items()}
        return entries if kind is dict else (_MAPPINGS[kind], entries)
    if kind is list or kind in _SEQUENCES:
        items = [_child(i, item, depth) for i, item in enumerate(value)]
        return items if kind is list else (_SEQUENCES[kind], *items)
    if kind in _SETS:
        # Sorted, since a set's own order changes from one process to the next.
        return (_SETS[kind], *sorted((_child(item, item, depth) for item in value), key=repr))
    return _encode_rare(value)


def _encode_text(text: str) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError:  # A file name that os.fsdecode gave surrogates.
        return ("str", _encode_bytes(text.encode(errors="surrogatepass")))
    return text


def _encode_bytes(data: bytes) -> Any:
    if len(data) <= _MAX_INLINE_BYTES:
        return data.hex()
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _encode_rare(value: Any) -> Any:
    kind = type(value)
    if torch.nn.parameter.is_lazy(value):
        raise _Refusal("it is lazy and has no shape yet. Run one forward pass first.")
    if shards.is_sharded(value):
        try:
            return shards.encode(value)
        except ValueError as error:
            raise _Refusal(str(error)) from None
    if isinstance(value, torch.Tensor):
        return value
    if kind.__name__ == "PerRank":
        raise _Refusal("a PerRank must be an entry of the state itself, and not inside one.")
    if kind is bytes:
        return ("bytes", _encode_bytes(value))
    if kind is complex:
        return ("complex", value.real, value.imag)
    if kind is torch.dtype or kind is torch.device:
        return (f"torch.{kind.__name__}", str(value).removeprefix("torch."))
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
        if kind is np.ndarray and value.dtype in _TORCH_CAN_HOLD:
            shareable = value.flags.writeable and value.flags.forc and value.flags.aligned
            return ("numpy.ndarray", torch.from_numpy(value if shareable else value.copy()))
        array = np.asarray(value)
        tag = "numpy.bytes" if kind is np.ndarray else "numpy.scalar"
        return (tag, array.dtype.str, _encode_bytes(array.tobytes()), *array.shape)
    raise _Refusal(
        f"a {kind.__module__}.{kind.__qualname__} cannot be stored. Use tensors, NumPy arrays of "
        "numbers, and Python's own numbers, strings and containers."
    )


def _bytes(data: Any) -> bytes:
    return bytes.fromhex(data) if isinstance(data, str) else bytes(data.numpy())


def _array(dtype: str, data: Any, *shape: int) -> Any:
    return np.frombuffer(_bytes(data), np.dtype(dtype)).reshape(shape).copy()


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {name}")
    return dtype


def _sparse(indices: Any, values: Any, shape: list[int], coalesced: bool) -> torch.Tensor:
    # With check_invariants=True alone, torch 2.11 warns that the checks are off.
    with torch.sparse.check_sparse_tensor_invariants():  # type: ignore[no-untyped-call]
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced)


_DECODERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "int": lambda digits: int(digits, 16),
    "str": lambda data: _bytes(data).decode(errors="surrogatepass"),
    "bytes": _bytes,
    "complex": complex,
    "torch.Size": lambda *sizes: torch.Size(sizes),
    "torch.dtype": _dtype,
    "torch.device": torch.device,
    "sparse": _sparse,
    shards.TAG: shards.decode,
    "numpy.ndarray": lambda tensor: tensor.numpy(),
    "numpy.bytes": _array,
    "numpy.scalar": lambda *parts: _array(*parts)[()],
}


def decode(tree: Any) -> Any:
    kind = type(tree)
    if kind is list:
        return [decode(item) for item in tree]
    if kind is dict:
        return {decode(key): decode(value) for key, value in tree.items()}
    if kind is tuple:
        if tree[0] not in _DECODERS:
            raise ValueError(f'it holds a "{tree[0]}", which this dlrt does not know')
        return _DECODERS[tree[0]](*map(decode, tree[1:]))
    return tree


def copied(tree: Any) -> Any:
    """An encoded tree that shares no tensor with the given one."""
    kind = type(tree)
    if kind is list or kind is tuple:
        return kind(map(copied, tree))
    if kind is dict:
        return {key: copied(value) for key, value in tree.items()}
    return tree.detach().clone() if isinstance(tree, torch.Tensor) else tree
