import functools
import operator
from collections.abc import Iterator

import torch

from dlrt import _C
from dlrt._checks import whole
from dlrt._state.adapter import Native
from dlrt.data import Tensors


class DataLoader(Native):
    """Batches in an order that depends only on the seed and the epoch, from any position at once.

    `batch_size` is for each rank. `num_workers` threads read ahead; with none, the loop does the
    reading. The batches are the same either way.
    """

    _native: _C.DataLoader

    def __init__(
        self,
        dataset: Tensors | torch.utils.data.TensorDataset,
        batch_size: int = 1,
        shuffle: bool | None = None,
        *,
        num_workers: int = 0,
        drop_last: bool = False,
        prefetch_factor: int | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        pad: bool = True,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if type(dataset) is torch.utils.data.TensorDataset:
            source = Tensors(*dataset.tensors)
        elif isinstance(dataset, Tensors) and type(dataset).__getitem__ is Tensors.__getitem__:
            source = dataset
        else:
            raise TypeError(
                f"DataLoader reads dlrt.data.Tensors or a TensorDataset, not a "
                f"{type(dataset).__name__}. Pass dlrt.data.Tensors(inputs, targets)."
            )
        self.dataset = dataset
        self.batch_size = batch_size
        self._native = _C.DataLoader(
            source._native,
            whole("batch_size", batch_size),
            bool(shuffle),
            operator.index(seed) % 2**64,
            bool(drop_last),
            bool(pad),
            whole("rank", rank),
            whole("world_size", world_size),
            whole("num_workers", num_workers),
            whole("prefetch_factor", 2 if prefetch_factor is None else prefetch_factor),
            torch.device("cpu" if device is None else device),
        )

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        """After an unfinished iteration, begins the next epoch; after a restore, goes on."""
        return iter(functools.partial(self._native.next, self._native.start()), None)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return self._native.size()

    @property
    def epoch(self) -> int:
        return self._native.epoch()

    @property
    def position(self) -> int:
        """The samples of this epoch that all ranks together have been handed."""
        return self._native.position()

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch, unless a restore has just put the loader inside it."""
        self._native.set_epoch(whole("epoch", epoch))

    def peek(self) -> list[torch.Tensor]:
        """The batch that comes next, without using it up."""
        return self._native.peek()
