"""The files that a job writes in its folder, kept in S3 between its attempts and after it."""

import contextlib
import json
import os
import re
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

from _dlrt_tools.aws import code, journal
from _dlrt_tools.aws.records import Records

_STAGED = ".dlrt-stage"
_FILES_A_BATCH = 256
Version = tuple[int, int]


class JobFiles:
    """Thread safe. Failures are `OSError`s."""

    def __init__(self, records: Records, job: str, folder: Path) -> None:
        from _dlrt_tools.s3.bucket import Bucket

        self._bucket, self._folder = Bucket(records.bucket, journal.say), folder
        self._prefix = records.key(f"{job}/files/")
        self._stored: dict[Path, Version | None] = {}
        """As each file was on the disk when S3 last had the same, if it ever had."""
        self._code: set[Path] = set()
        self._lock = threading.Lock()

    def restore(self, sent: set[Path], is_folder_current: bool, cancelled: threading.Event) -> None:
        """`sent` are the files of the job's code."""
        self._code, wanted = sent, {}
        for each in self._bucket.objects(self._prefix, cancelled):
            name = Path(each.key[len(self._prefix) :])
            if name.is_absolute() or ".." in name.parts or each.key.endswith("/"):
                continue
            self._stored[path := self._folder / name] = None
            if not (is_folder_current and path.exists()):
                wanted[each.key] = path
        self._bucket.download(wanted, cancelled)
        self._stored |= {path: _version(path) for path in wanted.values()}

    def upload(self, cancelled: threading.Event, *, with_mirrored_runs: bool) -> None:
        """A run's directory has a mirror of its own, which lacks only what is written last."""
        with self._lock:
            changed = [
                (path, version)
                for path in self._written(with_mirrored_runs)
                if (version := _version(path)) and version != self._stored.get(path)
            ]
            for start in range(0, len(changed), _FILES_A_BATCH):
                batch = dict(changed[start : start + _FILES_A_BATCH])
                with contextlib.ExitStack() as opened:
                    # A descriptor's path is text whatever the name is, and outlives a deletion.
                    files = {path: opened.enter_context(path.open("rb")) for path in batch}
                    self._bucket.upload(
                        {self._key(k): f"/proc/self/fd/{v.fileno()}" for k, v in files.items()},
                        cancelled,
                    )
                self._stored |= batch
            if deleted := [path for path in self._stored if not path.exists()]:
                self._bucket.delete(map(self._key, deleted), self._prefix)
                for path in deleted:
                    del self._stored[path]

    def _key(self, path: Path) -> str:
        name = os.fsencode(path.relative_to(self._folder))
        return self._prefix + name.decode(errors="backslashreplace")

    def _written(self, with_mirrored_runs: bool) -> Iterator[Path]:
        staged: set[Path] = set()
        for top, folders, names in os.walk(self._folder):
            here = Path(top)
            if _STAGED in names:
                staged.update(here / name for name in (_STAGED, *_staged_names(here / _STAGED)))
            if any(name.startswith(".mirror-") for name in names):
                for kind in (folders, names):
                    kind[:] = [n for n in kind if with_mirrored_runs and not _is_runs_own(n)]
            folders[:] = [name for name in folders if name != "__pycache__"]
            for path in (here / name for name in names):
                is_code = (
                    path in self._code and (_version(path) or (0, 0))[1] == code.MODIFIED * 10**9
                )
                if path not in staged and not is_code:
                    yield path


def _is_runs_own(name: str) -> bool:
    return bool(re.match(r"\.|step-\d{8,}\.\d+\.\d+|(status\.json|meter\.jsonl)$", name))


def _staged_names(record: Path) -> Iterator[str]:
    """`dlrt stage` has these from S3 already."""
    for line in record.read_text().splitlines():
        with contextlib.suppress(ValueError):
            yield from json.loads(line).get("etags", ())


def _version(path: Path) -> Version | None:
    """None for anything but a regular file."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISREG((status := path.lstat()).st_mode):
            return status.st_size, status.st_mtime_ns
    return None
