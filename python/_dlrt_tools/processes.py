"""This process's descendants, as /proc shows them."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    state: str
    """Such as "T" if it is stopped, or "Z" if it has ended."""


def find(pid: int) -> Process | None:
    with contextlib.suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
        return Process(pid, int(parent), state.decode())
    return None


def descendants() -> list[Process]:
    """Each comes after its parent."""
    children: dict[int, list[Process]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        if process := find(int(folder.name)):
            children.setdefault(process.parent, []).append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def send(pid: int, number: int) -> None:
    """To a process that may have ended, or may be another user's, as under sudo."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
