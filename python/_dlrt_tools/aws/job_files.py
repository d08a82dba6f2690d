"""The files that a job writes in its folder, kept in S3 between its attempts and after it.

Each file is an object of its own, for the user to download. An index beside them has what an object
cannot hold: modes, times, links, empty folders, and which files of its code the job has deleted.
"""

import contextlib
import json
import os
import stat
import threading
from pathlib import Path

from _dlrt_tools.aws import journal
from _dlrt_tools.aws.folder_scan import Entry, entry_at, scan
from _dlrt_tools.aws.jobs import Job
from _dlrt_tools.aws.records import Records

_FILES_A_BATCH = 256
_IN_A_MIRROR = "/dlrt-files/"


def object_name(name: str) -> str:
    """A key must be UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


class JobFiles:
    """Thread safe. Failures are `OSError`s. `sent` are the paths of the job's code."""

    def __init__(self, records: Records, job: Job, folder: Path, sent: set[str]) -> None:
        from _dlrt_tools.s3.bucket import Bucket

        self._bucket = Bucket(records.bucket, journal.say)
        self._job, self._folder, self._sent = job, folder, sent
        self._prefix = records.key(f"{job.first_id}/files/")
        self._index_key = records.key(f"{job.first_id}/files.json")
        self._index = b""
        self._stored: dict[str, Entry | None] = {}
        """The files in S3, each as it was on this disk when the two were last the same."""
        self._lock = threading.Lock()

    def restore(self, is_folder_current: bool, cancelled: threading.Event) -> None:
        self._index = self._bucket.read([self._index_key], cancelled).get(self._index_key, b"")
        index = json.loads(self._index or "{}")
        entries = {name: Entry(*fields) for name, fields in index.get("entries", {}).items()}
        names = {object_name(name): name for name in entries}
        stored = {
            names.get(name := each.key[len(self._prefix) :], name): each
            for each in self._bucket.objects(self._prefix, cancelled)
            if not each.key.endswith("/")
        }
        self._stored = dict.fromkeys(stored)
        sources = {name: each.key for name, each in stored.items()}
        # A run's mirror gets its files more often, so after a lost instance it may be ahead.
        for name, key, modified in self._in_mirrors(cancelled):
            if name in stored and modified > stored[name].modified:
                sources[name] = key
                entries.pop(name, None)
        wanted = {
            name: key
            for name, key in sources.items()
            if self._is_inside(name) and not (is_folder_current and entry_at(self._folder / name))
        }
        self._bucket.download({key: self._folder / name for name, key in wanted.items()}, cancelled)

        for name, entry in entries.items():
            if self._is_inside(name) and (
                name in wanted or not (entry.is_file or is_folder_current)
            ):
                _recreate(self._folder / name, entry)
        for name, key in wanted.items():
            if key == stored[name].key:
                self._stored[name] = entry_at(self._folder / name)
        if index.get("job") == self._job.id:
            for name in self._sent.intersection(index["deleted"]) - stored.keys():
                (self._folder / name).unlink(missing_ok=True)

    def _in_mirrors(self, cancelled: threading.Event) -> list[tuple[str, str, float]]:
        """The path in the folder, the key and the time of each."""
        root = (self._job.mirror or "").removeprefix(f"s3://{self._bucket.name}/")
        if root == (self._job.mirror or ""):
            return []
        return [
            (each.key[len(root) :].replace(_IN_A_MIRROR, "/", 1)[1:], each.key, each.modified)
            for each in self._bucket.objects(f"{root}/", cancelled)
            if _IN_A_MIRROR in each.key
        ]

    def _is_inside(self, name: str) -> bool:
        path = self._folder / name
        return path.name != ".." and Path(os.path.realpath(path.parent)).is_relative_to(
            self._folder
        )

    def upload(self, cancelled: threading.Event) -> None:
        with self._lock:
            entries = scan(self._folder, self._sent)
            files = {name: entry for name, entry in entries.items() if entry.is_file}
            changed = [name for name, entry in files.items() if entry != self._stored.get(name)]
            for start in range(0, len(changed), _FILES_A_BATCH):
                self._put(batch := changed[start : start + _FILES_A_BATCH], cancelled)
                self._stored |= {name: files[name] for name in batch}
            if not self._folder.is_dir():  # A disk that has failed says nothing of its files.
                return
            if gone := self._stored.keys() - files.keys():
                self._bucket.delete(
                    [self._prefix + object_name(name) for name in gone], self._prefix
                )
                self._stored = {name: self._stored[name] for name in files}
            deleted = sorted(name for name in self._sent if entry_at(self._folder / name) is None)
            index = json.dumps(dict(job=self._job.id, entries=entries, deleted=deleted)).encode()
            if index != self._index and (entries or deleted or self._index):
                self._bucket.upload({self._index_key: index}, cancelled)
                self._index = index

    def _put(self, names: list[str], cancelled: threading.Event) -> None:
        with contextlib.ExitStack() as opened:
            contents = {}
            for name in names:
                # A descriptor's path is text whatever the name is, and outlives a deletion.
                file = opened.enter_context((self._folder / name).open("rb"))
                contents[self._prefix + object_name(name)] = f"/proc/self/fd/{file.fileno()}"
            self._bucket.upload(contents, cancelled)


def _recreate(path: Path, entry: Entry) -> None:
    """All but a file's content."""
    if entry.is_file:
        path.chmod(stat.S_IMODE(entry.mode))
        os.utime(path, ns=(entry.modified_ns, entry.modified_ns))
    elif entry.link and not (path.is_dir() and not path.is_symlink()):
        path.unlink(missing_ok=True)
        path.symlink_to(entry.link)
    elif not os.path.lexists(path):
        path.mkdir(parents=True)
