import os
import weakref
from collections.abc import Callable


def close_with(owner: object, close: Callable[[], None]) -> Callable[[], None]:
    """Calls `close` when `owner` is collected or the interpreter exits, but not in a fork.
    The result calls it sooner."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: close() if os.getpid() == pid else None)
