"""A stand-in for another library's loader, which reads through dlrt's."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from dlrt import _C
from dlrt._loader import DataLoader
from dlrt._sources.mixture import Mixture


def resume_mixture(loader: DataLoader, state: dict[str, Any], epoch: int, batches: int) -> bool:
    """Puts it where a trainer expects it, with each source where `state` has it.

    Returns False, and does nothing, unless both are of a mixture.
    """
    if not (isinstance(loader.dataset, Mixture) and state.get("layout", {}).get("is_mixture")):
        return False
    position = batches * loader._options.global_size
    layout = _C.layout_moved_to(state, epoch, position)
    loader.load_state_dict(
        state | dict(epoch=epoch, position=position, length=len(loader.dataset), layout=layout)
    )
    return True


class Resumable:
    """It has the attributes of `original`, and the batches and the `epoch` of `loader`."""

    def __init__(self, original: Any, loader: DataLoader) -> None:
        self.original, self.loader = original, loader
        self.batches_to_skip = 0
        """By the next iteration, for a position that is known only as a count."""

    def __getattr__(self, name: str) -> Any:
        # Whoever holds it must not also save and load the position.
        if name in ("original", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        count, self.batches_to_skip = self.batches_to_skip, 0
        collections.deque(itertools.islice(batches, count), maxlen=0)
        return batches

    @property
    def epoch(self) -> int:
        return self.loader.epoch

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)
        if self.original is not self.loader and hasattr(self.original, "set_epoch"):
            self.original.set_epoch(epoch)
