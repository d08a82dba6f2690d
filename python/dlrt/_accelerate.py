"""What `Accelerator.prepare` returns, as entries of a manager's state."""

from collections.abc import Iterator, Mapping
from typing import Any

from dlrt._errors import CheckpointError
from dlrt._loader import DataLoader
from dlrt._loader.foreign import dispatches, is_prepared
from dlrt._loader.resumable import Resumable
from dlrt._state import PerRank

_WRAPPED = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}


class _Prepared(Resumable):
    def __iter__(self) -> Iterator[Any]:
        """Accelerate has told the dataset the number of this job's epoch, and not the run's."""
        batches = super().__iter__()
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        return batches


def unwrapped(state: Mapping[str, Any]) -> dict[str, Any]:
    """A prepared loader is changed, so that from now on it reads through a `dlrt.DataLoader`."""
    return {name: _inside(name, value) for name, value in state.items()}


def _inside(name: str, value: Any) -> Any:
    if isinstance(value, PerRank):
        return PerRank(_inside(name, value.value))
    if not type(value).__module__.startswith("accelerate."):
        return value
    if attribute := _WRAPPED.get(type(value).__name__):
        return getattr(value, attribute)
    if not is_prepared(value):
        return value
    if dispatches(value):
        raise CheckpointError(
            f"cannot save {name}: Accelerate reads this loader on rank 0 alone. Pass "
            "DataLoaderConfiguration(dispatch_batches=False), or use dlrt.DataLoader.from_torch."
        )
    if hasattr(value.base_dataloader, "state_dict"):  # It is torchdata's, which keeps its place.
        return value
    if not isinstance(value.base_dataloader, Resumable):
        value.base_dataloader = _Prepared(value.base_dataloader, DataLoader.from_torch(value))
    return value.base_dataloader.loader
