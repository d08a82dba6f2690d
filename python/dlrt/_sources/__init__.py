"""Datasets that C++ reads. `dlrt.data` is their public home."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dlrt import _C
from dlrt._checks import as_int
from dlrt._sources.patterns import PathLike, expand, locations


class Source(torch.utils.data.Dataset[Any]):
    """Also an ordinary dataset, for a `collate_fn`, for torch's own loader or for a look."""

    _native: _C.Source

    def __len__(self) -> int:
        return self._native.size()

    def _reads_natively(self) -> bool:
        """Not if a subclass gives samples of its own."""
        methods = (type(self).__getitem__, type(self).__len__)
        return all(map(_is_ours, methods)) and batch_reader(self) is None

    def _has_own_order(self) -> bool:
        """As a stream and a mixture have, unless a subclass numbers its samples otherwise."""
        return self._native.has_own_order() and len(self) == self._native.size()

    def _has_views(self) -> bool:
        """Whether a sample's images are in a list of their own."""
        return False

    def _require_unchanged(self) -> None:
        """As an iteration starts: C++ has its own copy of what the source was made from."""

    def _gather(self, indices: list[int]) -> None:
        """`__getitem__` is about to be called for each, so a stream may download them together."""
        if self._has_own_order():
            self._native.gather([index for index in indices if 0 <= index < len(self)])

    def _checked(self, index: int) -> int:
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} samples")
        return int(index) % len(self)

    def _sample(self, index: int, key: int = 0) -> list[torch.Tensor]:
        batch = self._native.finish(self._native.batch_of_one(self._checked(index), key))
        return [tensor[0] for tensor in batch]

    def _open(self) -> _C.Source:
        """Makes `_native` from the object's attributes, again in each process that unpickles it."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_native"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They were given when it was first made.
            self._native = self._open()


def _is_ours(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith(__name__)


def batch_reader(dataset: Any) -> Any:
    """The dataset's `__getitems__`, if it has one that gives samples."""
    method = getattr(dataset, "__getitems__", None)
    return None if isinstance(dataset, Source) and _is_ours(method) else method


def stream_options(
    directory: PathLike | None, limit: int | None, index: str | None
) -> tuple[Path | None, int | None, str | None]:
    """The arguments of `_C.StreamOptions`."""
    place = None if directory is None else Path(directory).expanduser().absolute()
    is_whole = isinstance(limit, float) and limit.is_integer()  # Such as 50e9.
    return (
        place,
        as_int("cache_bytes", int(limit or 0) if is_whole else limit),
        index and str(index),
    )


class Tensors(Source):
    """A dataset of tensors in memory, like `TensorDataset`: sample `i` is row `i` of each.

    Args:
        *tensors: CPU tensors or NumPy arrays with the same number of rows. Contiguous ones are not
            copied.

    Attributes:
        tensors: The tensors, as a tuple.
    """

    def __init__(self, *tensors: Any) -> None:
        native = self._native = _C.Tensors([_as_tensor(tensor) for tensor in tensors])
        self.tensors = tuple(native.tensors())

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def _open(self) -> _C.Source:
        return _C.Tensors(list(self.tensors))


def as_source(dataset: Any) -> Any:
    """A `TensorDataset` that C++ can read becomes `Tensors`. Any other dataset stays as it is."""
    is_plain = type(dataset) is torch.utils.data.TensorDataset and all(
        each.is_cpu and each.layout is torch.strided for each in dataset.tensors
    )
    return Tensors(*dataset.tensors) if is_plain else dataset


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        value = np.asarray(value, value.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        # A read-only memory map is safe here, where nothing writes to it.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.as_tensor(value)


class Tokens(Source):
    """A dataset of token files, memory-mapped or streamed from S3, for language modelling.

    A sample is `(inputs, targets)`: `length` tokens, and the same tokens shifted by one, both as
    int64. Samples follow one another, and none crosses from one file into the next.

    Args:
        paths: A file, a folder, a glob, a range such as "train-{000..127}.bin", or a list of those.
            They may be `s3://` URLs.
        length: The number of tokens in a sample.
        dtype: The integer type of the tokens, as a torch or NumPy dtype or a name such as "uint16".
            It is required unless the files are `.npy` or have llm.c's header.
        end_token: The token that ends each document. With it, a sample is `(inputs, targets,
            positions, documents)`: each input's position in its document, and the number of its
            document, both counted from the start of the sample.
        cache_dir: Where to keep downloads from S3. A host's ranks and sources may share it.
            The default is on the instance store, or else in the user's cache.
        cache_bytes: The most that `cache_dir` holds. The default is half of the disk's free space.
        index: The `s3://` URL that was given to `dlrt index --out`, if it is not beside the shards.

    Attributes:
        paths: The files or URLs that were found.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        length: int,
        dtype: Any = None,
        *,
        end_token: int | None = None,
        cache_dir: PathLike | None = None,
        cache_bytes: int | None = None,
        index: str | None = None,
    ) -> None:
        self.paths = expand(paths, ("*.bin", "*.npy"))
        self.length = as_int("length", length)
        self.dtype = dtype
        self.end_token = as_int("end_token", end_token)
        self._stream = stream_options(cache_dir, cache_bytes, index)
        self._native = self._open()

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        return tuple(self._sample(index))

    def _open(self) -> _C.Source:
        dtype = self.dtype
        if not isinstance(dtype, torch.dtype | None):
            dtype = torch.from_numpy(np.empty(0, dtype)).dtype
        options = _C.TokenOptions(self.end_token, _C.StreamOptions(*self._stream))
        native = _C.Tokens(self.paths, self.length, dtype, options)
        self.paths = locations(native.locations())
        return native
