"""Follows `torch.compile`, which is long work for `dlrt run`, and tells the listeners of it."""

import sys
from typing import Protocol

from dlrt import _C


class Listener(Protocol):
    def compilation_starts(self) -> None: ...


listeners: list[Listener] = []
_in_progress: list[_C.LongWork] = []


def follow() -> None:
    """Importing the compiler is slow. Any optimizer or compiled model has done that already."""
    if "torch._dynamo" not in sys.modules:
        return
    from torch._dynamo import callback

    if _start not in callback.callback_handler.start_callbacks:
        callback.on_compile_start(_start)
        callback.on_compile_end(_end)


def _start(_: object) -> None:
    _in_progress[:] = [_C.LongWork()]
    for listener in listeners:
        listener.compilation_starts()


def _end(_: object) -> None:
    _in_progress.clear()
