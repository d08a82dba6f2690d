"""The one save that `dlrt.async_save` may have in the background."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._lifetime import close_with


class AsyncSave:
    """A save that `dlrt.async_save` has begun. The process waits for it before it exits."""

    def __init__(self, native: _C.Checkpointer, path: Path) -> None:
        global _latest
        self.path = path
        """The checkpoint's directory."""
        self._native = native
        self._failure: str | None = None
        self._lock = threading.Lock()
        close_with(self, lambda: None if native.close() else _C.fail_at_exit())
        _latest = self

    def done(self) -> bool:
        """Whether the save has ended, whether or not it succeeded."""
        return self._native.done()

    def wait(self) -> None:
        """Waits until the checkpoint is durable, and raises `CheckpointError` if it has failed."""
        self._take_failure()
        if self._failure is not None:
            raise CheckpointError(self._failure)

    def _take_failure(self) -> str | None:
        """Waits, and returns a failure that nobody has heard of."""
        with self._lock:
            try:
                self._native.wait()
            except CheckpointError as error:
                self._failure = str(error)
                return self._failure
        return None


def _reset() -> None:
    global _latest, _turn
    _latest, _turn = None, threading.RLock()


_latest: AsyncSave | None = None
_turn = threading.RLock()
os.register_at_fork(after_in_child=_reset)


@contextlib.contextmanager
def after_earlier_saves() -> Iterator[None]:
    """Keeps the calls of all threads in order.

    An earlier failure is only a warning here: another rank may have heard of it already, and would
    go on alone.
    """
    global _latest
    with _turn:
        if _latest is not None:
            failure, _latest = _latest._take_failure(), None
            if failure is not None:
                warnings.warn(f"an earlier async_save has failed: {failure}", stacklevel=4)
        yield
