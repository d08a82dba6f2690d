"""What a job has left in its folder, apart from what S3 has in another place already."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from _dlrt_tools.aws import code

_STAGED = ".dlrt-stage"
_MIRRORED = re.compile(
    r"\.(generation|run|mirror|fetched|dlrt-scratch)-.*"
    r"|\.?step-\d{8,}\.\d+\.\d+.*|status\.json|meter\.jsonl"
)
"""The names in a run's directory that are its manager's own."""


class Entry(NamedTuple):
    """A file, a link or a folder."""

    mode: int
    size: int = 0
    modified_ns: int = 0
    link: str = ""

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


def entry_at(path: Path) -> Entry | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        status = path.lstat()
        if stat.S_ISREG(status.st_mode):
            return Entry(status.st_mode, status.st_size, status.st_mtime_ns)
        if stat.S_ISLNK(status.st_mode):
            return Entry(status.st_mode, link=str(path.readlink()))
        if stat.S_ISDIR(status.st_mode):
            return Entry(status.st_mode)
    return None


def scan(folder: Path, sent: set[str]) -> dict[str, Entry]:
    """By their paths in the folder. `sent` are those of the job's code."""
    found, staged_at = dict[str, Entry](), dict[Path, int]()
    for top, folders, files in os.walk(folder):
        here = Path(top)
        if record := entry_at(here / _STAGED):
            names = (_STAGED, *_staged_names(here / _STAGED))
            staged_at |= {here / name: record.modified_ns for name in names}
        is_mirrored = any(name.startswith(".mirror-") for name in files)
        for kind in (folders, files):
            kind[:] = [
                name
                for name in kind
                if name != "__pycache__" and not (is_mirrored and _MIRRORED.fullmatch(name))
            ]
        for path in (here / name for name in (*folders, *files)):
            name, entry = str(path.relative_to(folder)), entry_at(path)
            if entry is None or entry.modified_ns <= staged_at.get(path, -1):
                continue
            if not (name in sent and entry.modified_ns == code.MODIFIED * 10**9):
                found[name] = entry
    return found


def _staged_names(record: Path) -> Iterator[str]:
    for line in record.read_text().splitlines():
        with contextlib.suppress(ValueError):
            yield from json.loads(line).get("etags", ())
