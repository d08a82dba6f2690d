"""Sources that a `dlrt.DataLoader` reads on C++ threads."""

import warnings
from typing import Any

import numpy as np
import torch

from dlrt import _C

__all__ = ["Tensors"]


class Tensors(torch.utils.data.Dataset[tuple[torch.Tensor, ...]]):
    """Sample `i` is row `i` of each tensor or NumPy array. Contiguous ones are not copied."""

    def __init__(self, *tensors: Any) -> None:
        self._native = _C.Tensors([_as_tensor(tensor) for tensor in tensors])
        self.tensors = tuple(self._native.tensors())

    def __len__(self) -> int:
        return self._native.size()

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __reduce__(self) -> tuple[type["Tensors"], tuple[torch.Tensor, ...]]:
        return type(self), self.tensors


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        value = np.asarray(value, value.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        # A read-only memory map is safe here, where nothing writes to it.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.as_tensor(value)
