"""`dlrt stage`: a dataset from S3 to this node's disk."""

import contextlib
import fcntl
import json
import os
import time
import warnings
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tqdm import tqdm

from dlrt._storage.s3 import open_url
from dlrt._storage.views import Result, size

if TYPE_CHECKING:
    from _dlrt_tools.s3.bucket import Bucket, Object

_RECORD = ".dlrt-stage"
"""Holds the lock, and lines of JSON: the URL, and the name and ETag of each file that has arrived.

Earlier releases wrote one line, with the URL and the sizes.
"""
_SCRATCH = ".dlrt-scratch-"
_SECONDS_BETWEEN_NOTES = 10


def stage(url: str, folder: Path) -> Result:
    bucket, key = open_url(url)
    url, folder = f"s3://{bucket.name}/{key}".rstrip("/"), folder.absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise ValueError(f"{folder} is a file, or is under one. Name a directory.") from None
    with (folder / _RECORD).open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)  # The node's other ranks wait here, and find it done.
        staged_url, etags = _read_record(record)
        if staged_url not in (None, url):
            raise ValueError(f"{folder} already holds {staged_url}. Name another directory.")
        objects = _list(bucket, key, url)
        lacking = {
            name: each
            for name, each in objects.items()
            if not _is_current(folder / name, each, etags.get(name))
        }
        if lacking:
            _require_room(url, folder, lacking)
            _append(record, {"url": url})
            _download(bucket, folder, lacking, record)
    if gone := [name for name in etags if name not in objects and (folder / name).exists()]:
        warnings.warn(
            f"{len(gone)} file(s) in {folder}, such as {gone[0]}, are no longer in {url}. Delete "
            "them if they should not be trained on.",
            stacklevel=1,
        )
    total, copied = (sum(each.size for each in some.values()) for some in (objects, lacking))
    facts = {"url": url, "dir": str(folder), "files": len(objects), "bytes": total}
    what = f"copied {size(copied)}" if lacking else "already there"
    text = f"{len(objects)} file(s), {size(total)}, in {folder}: {what}."
    return Result(facts | {"copied_bytes": copied}, text)


def _read_record(record: IO[str]) -> tuple[str | None, dict[str, str]]:
    """The ETag of a file that an earlier release staged is empty."""
    url, etags = None, dict[str, str]()
    record.seek(0)
    for line in record:
        with contextlib.suppress(ValueError):  # A kill has truncated it.
            entry = json.loads(line)
            url = entry.get("url", url)
            etags |= dict.fromkeys(entry.get("sizes", ()), "") | entry.get("etags", {})
    return url, etags


def _append(record: IO[str], entry: dict[str, Any]) -> None:
    record.write(f"\n{json.dumps(entry)}")
    record.flush()


def _list(bucket: "Bucket", key: str, url: str) -> dict[str, "Object"]:
    """By each file's path in the folder."""
    prefix = f"{key}/" if key else ""
    objects = {
        each.key[len(prefix) :]: each
        for each in bucket.objects(prefix)
        if not each.key.endswith("/")
    }
    if not objects and key and (single := bucket.find(key)) is not None:
        objects = {key.rpartition("/")[2]: single}
    if not objects:
        raise ValueError(f"there is nothing at {url}. Check the prefix.")
    objects.pop(_RECORD, None)
    for name, each in objects.items():
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"the key {each.key!r} would land outside the directory. Rename it.")
    return objects


def _is_current(file: Path, wanted: "Object", etag: str | None) -> bool:
    try:
        status = file.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    is_same = etag == wanted.etag or (etag == "" and status.st_mtime + 1 >= wanted.modified)
    return is_same and status.st_size == wanted.size


def _require_room(url: str, folder: Path, lacking: dict[str, "Object"]) -> None:
    disk = os.statvfs(folder)
    needed = sum(-(-each.size // disk.f_frsize) for each in lacking.values()) * disk.f_frsize
    if needed > (free := disk.f_bavail * disk.f_frsize):
        raise OSError(
            f"{url} needs {size(needed)} more in {folder}, and {size(free)} is free. "
            "Use a larger disk: on a DLAMI, the instance store is /opt/dlami/nvme."
        )


def _download(
    bucket: "Bucket", folder: Path, lacking: dict[str, "Object"], record: IO[str]
) -> None:
    for parent in {(folder / name).parent for name in lacking}:
        for left in parent.glob(f"{_SCRATCH}*"):  # By a download that was killed.
            if left.is_file():
                left.unlink()
    names = {each.key: name for name, each in lacking.items()}
    targets = {key: folder / name for key, name in names.items()}

    arrived: dict[str, str] = {}
    noted_at = time.monotonic()

    def note_arrived() -> None:
        nonlocal noted_at
        os.sync()  # First, or after a power cut the record could vouch for an unwritten file.
        _append(record, {"etags": arrived})
        arrived.clear()
        noted_at = time.monotonic()

    def note(key: str) -> None:
        name = names.pop(key)
        arrived[name] = lacking[name].etag
        if time.monotonic() - noted_at > _SECONDS_BETWEEN_NOTES:
            note_arrived()

    total = sum(each.size for each in lacking.values())
    try:
        with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            bucket.download(targets, progress=bar.update, on_arrival=note)
    finally:
        note_arrived()
    if names:
        raise OSError(f"{min(names)} was deleted from S3 during the download. Run it again.")
