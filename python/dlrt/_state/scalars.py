"""Values that hold no other value of a state: text, dates, paths, NumPy's arrays and the like."""

import datetime
import decimal
import fractions
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_MAX_INLINE_BYTES = 1024
_TORCH_CAN_HOLD = {np.dtype(code) for code in "?bBhHiIlLefdFD"}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_AS_TEXT = (decimal.Decimal, fractions.Fraction, uuid.UUID)
_PATHS = {kind.__name__: kind for kind in (pathlib.PurePosixPath, pathlib.PureWindowsPath)}


def encode_text(text: str) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError:  # A file name that os.fsdecode gave surrogates.
        return ("str", _encode_bytes(text.encode(errors="surrogatepass")))
    return text


def _encode_bytes(data: bytes | bytearray) -> Any:
    if len(data) <= _MAX_INLINE_BYTES:
        return data.hex()
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def encode(value: Any) -> tuple[Any, ...] | None:
    """None if it is of another kind."""
    kind = type(value)
    if kind is bytes or kind is bytearray:
        return (kind.__name__, _encode_bytes(value))
    if kind is complex:
        return ("complex", value.real, value.imag)
    if kind is range:
        return ("range", value.start, value.stop, value.step)
    if kind in _TORCH_CONSTANTS or kind is torch.device:
        return (f"torch.{kind.__name__}", str(value).removeprefix("torch."))
    if kind in _AS_TEXT:
        return (kind.__name__, str(value))
    if isinstance(value, pathlib.PurePath) and kind.__module__.startswith("pathlib"):
        return ("path", kind.__name__, encode_text(str(value)))
    if kind is datetime.timedelta:
        return ("timedelta", value.days, value.seconds, value.microseconds)
    if kind is datetime.date:
        return ("date", value.isoformat())
    if kind is datetime.datetime or kind is datetime.time:
        return (kind.__name__, value.isoformat(), getattr(value.tzinfo, "key", None), value.fold)
    if isinstance(value, np.dtype) and value.kind not in "OVT":
        return ("numpy.dtype", value.str)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
        return _encode_array(value)
    return None


def _encode_array(value: Any) -> tuple[Any, ...]:
    is_array = type(value) is np.ndarray
    if is_array and value.dtype in _TORCH_CAN_HOLD:
        shareable = value.flags.writeable and value.flags.forc and value.flags.aligned
        return ("numpy.ndarray", torch.from_numpy(value if shareable else value.copy()))
    array = np.asarray(value)
    tag = "numpy.bytes" if is_array else "numpy.scalar"
    return (tag, array.dtype.str, _encode_bytes(array.tobytes()), *array.shape)


def _bytes(data: Any) -> bytes:
    return bytes.fromhex(data) if isinstance(data, str) else bytes(data.numpy())


def _array(dtype: str, data: Any, *shape: int) -> Any:
    return np.frombuffer(_bytes(data), np.dtype(dtype)).reshape(shape).copy()


def torch_constant(name: str) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, _TORCH_CONSTANTS):
        raise ValueError(f"this version of torch has no {name}")
    return constant


def _moment(kind: Any) -> Callable[[str, str | None, int], Any]:
    def make(text: str, zone: str | None, fold: int) -> Any:
        moment = kind.fromisoformat(text).replace(fold=fold)
        return moment if zone is None else moment.replace(tzinfo=zoneinfo.ZoneInfo(zone))

    return make


DECODERS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "str": lambda data: _bytes(data).decode(errors="surrogatepass"),
    "bytes": _bytes,
    "bytearray": lambda data: bytearray(_bytes(data)),
    "complex": complex,
    "range": range,
    "path": lambda kind, text: _PATHS.get(kind, pathlib.Path)(text),
    "timedelta": datetime.timedelta,
    "date": datetime.date.fromisoformat,
    "datetime": _moment(datetime.datetime),
    "time": _moment(datetime.time),
    "torch.device": torch.device,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": lambda tensor: tensor.numpy(),
    "numpy.bytes": _array,
    "numpy.scalar": lambda *parts: _array(*parts)[()],
    **{f"torch.{kind.__name__}": torch_constant for kind in _TORCH_CONSTANTS},
    **{kind.__name__: kind for kind in _AS_TEXT},
}
