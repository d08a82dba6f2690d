from collections.abc import Iterable
from typing import Any, NoReturn

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from dlrt import _C
from dlrt._checks import as_float, as_int
from dlrt._sources import Source, as_source

NEEDS_OWN_ORDER = (
    "a Mixture chooses its own order. In torch's loader, under a sampler, or in a Subset or a "
    "ConcatDataset, its sources would never get past its first epoch. Pass it to dlrt.DataLoader "
    "itself, with shuffle=True, and take a Subset of each source."
)


class Mixture(Source):
    """Samples of several datasets, in fixed shares.

    Under a `dlrt.DataLoader`, each source goes through its own epochs, whatever the mixture's are.
    At a resume you can change the weights, or add sources at the end, and each keeps its place.

    Args:
        sources: Sources of `dlrt.data`, local or on S3, or any other datasets with a length. If all
            are native and give the same shapes, so is the mixture.
        weights: Each one's share of the samples, in any unit. The default is their lengths.
        length: The samples in an epoch of the mixture. The default is the sum of their lengths.
    """

    _native: _C.Mixture

    def __init__(
        self,
        sources: Iterable[Any],
        weights: Iterable[float] | None = None,
        length: int | None = None,
    ) -> None:
        if isinstance(sources, dict) or not isinstance(sources, Iterable):
            raise TypeError("sources must be a list of datasets")
        self._sources = tuple(sources)
        for each in self._sources:
            if isinstance(each, IterableDataset | str) or not hasattr(each, "__len__"):
                raise TypeError(f"a mixture needs datasets with a length and indices, not {each!r}")
        sizes = [len(each) for each in self._sources]
        self._weights = tuple(
            as_float("a weight", each) for each in (sizes if weights is None else weights)
        )
        self._length = sum(sizes) if length is None else as_int("length", length)
        self._native = self._open()

    @property
    def sources(self) -> tuple[Any, ...]:
        """The sources, as they were given."""
        return self._sources

    @property
    def weights(self) -> tuple[float, ...]:
        """The weights, as they were given."""
        return self._weights

    def __getitem__(self, index: int) -> Any:
        """Outside a `dlrt.DataLoader`, a mixture is its first epoch, unshuffled."""
        part, own = self._native.locate(self._checked(index))
        return self._sources[part][own]

    def __getitems__(self, _: object) -> NoReturn:
        """Only torch's loader calls this."""
        raise ValueError(NEEDS_OWN_ORDER)

    def _gather(self, indices: list[int]) -> None:
        places = [self._native.locate(index) for index in indices if index >= 0]
        for number, source in enumerate(self._sources):
            if isinstance(source, Source):
                source._gather([own for part, own in places if part == number])

    def _checked(self, index: int) -> int:
        """A loader names each source's own samples with indices beyond the length."""
        return index if isinstance(index, PlannedIndex) else super()._checked(index)

    def _reads_natively(self) -> bool:
        are_native = all(
            isinstance(e, Source) and e._reads_natively() for e in map(as_source, self._sources)
        )
        return are_native and super()._reads_natively() and self._native.has_alike_sources()

    def _has_views(self) -> bool:
        return any(isinstance(each, Source) and each._has_views() for each in self._sources)

    def _require_unchanged(self) -> None:
        for each in self._sources:
            if isinstance(each, Source):
                each._require_unchanged()

    def _open(self) -> _C.Mixture:
        natives = [
            each._native
            if isinstance(each, Source) and len(each) == each._native.size()
            else _C.PythonDataset(len(each))
            for each in map(as_source, self._sources)
        ]
        return _C.Mixture(natives, list(self._weights), self._length)


def holds_mixture(dataset: Any) -> bool:
    if isinstance(dataset, ConcatDataset):
        return any(map(holds_mixture, dataset.datasets))
    return (
        holds_mixture(dataset.dataset)
        if isinstance(dataset, Subset)
        else isinstance(dataset, Mixture)
    )


class PlannedIndex(int):
    """One that C++ has chosen for a loader."""
