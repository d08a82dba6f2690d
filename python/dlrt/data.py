"""Sources that a `dlrt.DataLoader` reads on C++ threads."""

from typing import Any

import torch

from dlrt import _C

__all__ = ["Tensors"]


class Tensors(torch.utils.data.Dataset[tuple[torch.Tensor, ...]]):
    """Sample `i` is row `i` of each tensor or NumPy array. Contiguous ones are not copied."""

    def __init__(self, *tensors: Any) -> None:
        self._native = _C.Tensors([torch.as_tensor(tensor) for tensor in tensors])
        self.tensors = tuple(self._native.tensors())

    def __len__(self) -> int:
        return self._native.size()

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __reduce__(self) -> tuple[type["Tensors"], tuple[torch.Tensor, ...]]:
        return type(self), self.tensors
