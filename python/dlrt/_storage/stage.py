"""`dlrt stage`: a dataset from S3 to this node's disk."""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from dlrt._storage.aws import aws, output_of
from dlrt._storage.views import Result, size

_RECORD = ".dlrt-stage"
"""Holds the lock, and once all is there, what was staged."""


@dataclass(frozen=True)
class _Source:
    bucket: str
    key: str
    s5cmd: tuple[str, ...]
    """The start of its command line, or nothing for the AWS CLI."""

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")


def stage(url: str, folder: Path) -> Result:
    source = _parse(url)
    folder = folder.absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise ValueError(f"{folder} is a file, or is under one. Name a directory.") from None
    with (folder / _RECORD).open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)  # The node's other ranks wait here, and find it done.
        record.seek(0)
        earlier = {}
        with contextlib.suppress(ValueError):
            earlier = json.loads(record.read())
        if earlier and earlier["url"] != source.url:
            raise ValueError(f"{folder} already holds {earlier['url']}. Name another directory.")
        sizes: dict[str, int] = earlier.get("sizes", {})
        copied = 0
        if not sizes or _lacking(folder, sizes):
            sizes, is_prefix = _list(source)
            copied = _copy(source, is_prefix, folder, sizes)
            record.truncate(0)
            json.dump({"url": source.url, "sizes": sizes}, record)
    total = sum(sizes.values())
    facts = {"url": source.url, "dir": str(folder), "files": len(sizes), "bytes": total}
    what = f"copied {size(copied)}" if copied else "already there"
    text = f"{len(sizes)} file(s), {size(total)}, in {folder}: {what}."
    return Result(facts | {"copied_bytes": copied}, text)


def _parse(url: str) -> _Source:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    if not url.startswith("s3://") or not bucket:
        raise ValueError(f"{url} is not like s3://bucket/prefix")
    s5cmd: tuple[str, ...] = ()
    # s5cmd would read these two as a pattern.
    if shutil.which("s5cmd") and not {"*", "?"} & set(key):
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        s5cmd = ("s5cmd", f"--endpoint-url={endpoint}") if endpoint else ("s5cmd",)
    return _Source(bucket, key.rstrip("/"), s5cmd)


def _list(source: _Source) -> tuple[dict[str, int], bool]:
    """Each file's size by its path in the folder, and whether the URL is a prefix."""
    lead = f"{source.key}/" if source.key else ""
    found = {key.removeprefix(lead): n for key, n in _objects(source, lead).items()}
    sizes = {name: count for name, count in found.items() if name and not name.endswith("/")}
    is_prefix = bool(sizes)
    if not is_prefix and (count := _objects(source, source.key).get(source.key)) is not None:
        sizes = {source.key.rpartition("/")[2]: count}
    if not sizes:
        raise ValueError(f"there is nothing at {source.url}. Check the prefix.")
    sizes.pop(_RECORD, None)
    for name in sizes:
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(
                f"the key {lead + name!r} would land outside the directory. Rename it."
            )
    return sizes, is_prefix


def _objects(source: _Source, prefix: str) -> dict[str, int]:
    if not source.s5cmd:
        where = f"--bucket={source.bucket}", f"--prefix={prefix}"
        text = aws(
            "s3api", "list-objects-v2", *where, "--query=Contents[].[Key,Size]", "--output=json"
        )
        return dict(json.loads(text) or [])
    root = f"s3://{source.bucket}/"
    try:
        lines = output_of(*source.s5cmd, "--json", "ls", f"{root}{prefix}*").splitlines()
    except OSError as error:
        if "no object found" not in str(error):
            raise
        return {}
    return {each["key"].removeprefix(root): each.get("size", 0) for each in map(json.loads, lines)}


def _lacking(folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    return {name: count for name, count in sizes.items() if _size_of(folder / name) != count}


def _size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


def _copy(source: _Source, is_prefix: bool, folder: Path, sizes: dict[str, int]) -> int:
    """Returns the bytes that were lacking. Files of the right size stay, so a rerun goes on."""
    lacking = _lacking(folder, sizes)
    if not lacking:
        return 0
    total, disk = sum(lacking.values()), os.statvfs(folder)
    needed = sum(-(-count // disk.f_frsize) for count in lacking.values()) * disk.f_frsize
    if needed > (free := disk.f_bavail * disk.f_frsize):
        raise OSError(
            f"{source.url} needs {size(needed)} more in {folder}, and {size(free)} is free. "
            "Use a larger disk: on a DLAMI, the instance store is /opt/dlami/nvme."
        )
    if not is_prefix:
        words = [*(source.s5cmd or ("aws", "s3")), "cp", source.url, f"{folder}/"]
    elif source.s5cmd:
        words = [*source.s5cmd, "sync", "--size-only", f"--exclude={_RECORD}", f"{source.url}/*"]
        words.append(f"{folder}/")
    else:
        words = ["aws", "s3", "sync", "--size-only", f"--exclude={_RECORD}", "--only-show-errors"]
        words += [f"{source.url}/", str(folder)]
    _run_with_progress(words, folder, total)
    if still := _lacking(folder, lacking):
        raise OSError(f"{len(still)} file(s) did not arrive, such as {min(still)}. Run it again.")
    os.sync()
    return total


def _run_with_progress(words: list[str], folder: Path, total: int) -> None:
    """Progress is the disk's growth, which shows for a large file too, and with either client."""
    before = shutil.disk_usage(folder).used
    with (
        tempfile.TemporaryFile("w+") as errors,
        tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar,
        subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=errors
        ) as client,
    ):
        try:
            while client.poll() is None:
                time.sleep(0.1)
                bar.update(min(max(shutil.disk_usage(folder).used - before, bar.n), total) - bar.n)
        finally:
            client.terminate()
        if client.returncode != 0:
            errors.seek(0)
            raise OSError(f"{words[0]} ended with code {client.returncode}: {errors.read(600)}")
