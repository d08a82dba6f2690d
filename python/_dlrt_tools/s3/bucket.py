"""The operations on one bucket. Keys are whole ones, and failures are `S3Error`s."""

import contextlib
import threading
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from _dlrt_tools.s3.connection import Connection
from _dlrt_tools.s3.errors import S3Error, explained
from _dlrt_tools.s3.transfers import Content, Progress, Sink, Transfers, run_all

_KEYS_A_DELETE = 1000
_CONNECT_SECONDS = 3
_BAD_CREDENTIALS = (
    "ExpiredToken",
    "InvalidToken",
    "InvalidAccessKeyId",
    "TokenRefreshRequired",
    "400",
    "403",
)
_NEVER = threading.Event()


class Object(NamedTuple):
    key: str
    size: int
    modified: float
    etag: str


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key, with no slash at its end."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    if not url.startswith("s3://") or not bucket:
        raise ValueError(f"{url} is not like s3://bucket/prefix")
    return bucket, key.rstrip("/")


class Bucket:
    """Thread safe. It contacts nothing until its first operation."""

    def __init__(self, name: str, warn: Callable[[str], object] = warnings.warn) -> None:
        self.name = name
        self._warn = warn
        self._connected: tuple[Connection, Transfers] | None = None
        self._connecting = threading.Lock()
        self._may_delete_versions = True
        self._written: set[str] = set()

    def _connect(self) -> tuple[Connection, Transfers]:
        """Threads share one attempt, but a silent server holds up no later one for long."""
        is_locked = self._connecting.acquire(timeout=_CONNECT_SECONDS)
        try:
            if (connected := self._connected) is None:
                connection = Connection(self.name)
                connected = self._connected = connection, Transfers(connection)
            return connected
        finally:
            if is_locked:
                self._connecting.release()

    @contextlib.contextmanager
    def _using(self) -> Iterator[tuple[Any, Transfers]]:
        try:
            with explained():
                connection, transfers = self._connected or self._connect()
                yield connection.client, transfers
        except S3Error as error:
            if error.code in _BAD_CREDENTIALS:
                self._connected = None  # The user may have put new ones in their file.
            raise

    def _pages(self, client: Any, operation: str, prefix: str, **more: str) -> Iterator[Any]:
        yield from client.get_paginator(operation).paginate(Bucket=self.name, Prefix=prefix, **more)

    def objects(
        self, prefix: str, cancelled: threading.Event = _NEVER, is_deep: bool = True
    ) -> Iterator[Object]:
        """`prefix` is empty or ends in a slash, as a directory bucket requires."""
        with self._using() as (client, _):
            depth = {} if is_deep else {"Delimiter": "/"}
            for page in self._pages(client, "list_objects_v2", prefix, **depth):
                if cancelled.is_set():
                    raise S3Error("the listing was cancelled")
                for each in page.get("Contents", ()):
                    yield Object(
                        each["Key"], each["Size"], each["LastModified"].timestamp(), each["ETag"]
                    )

    def find(self, key: str) -> Object | None:
        try:
            with self._using() as (client, _):
                found = client.head_object(Bucket=self.name, Key=key)
        except S3Error as error:
            if error.is_missing_key:
                return None
            raise
        return Object(key, found["ContentLength"], found["LastModified"].timestamp(), found["ETag"])

    def upload(self, contents: Mapping[str, Content], cancelled: threading.Event = _NEVER) -> None:
        def require_done(key: str, is_there: bool) -> None:
            if not is_there:
                raise S3Error(f"S3 answered the upload of {key} with 404. Check the bucket's name.")

        with self._using() as (_, transfers):
            started = ((key, transfers.upload(key, content)) for key, content in contents.items())
            run_all(started, cancelled, require_done)
        self._written.update(contents)

    def download(
        self,
        targets: Mapping[str, Path],
        cancelled: threading.Event = _NEVER,
        progress: Progress | None = None,
        on_arrival: Callable[[str], object] = lambda _: None,
    ) -> None:
        """Each file appears whole or not at all. Keys that do not exist are skipped."""
        partial: dict[str, Path] = {}

        def start(transfers: Transfers, key: str) -> Any:
            targets[key].parent.mkdir(parents=True, exist_ok=True)
            partial[key] = targets[key].with_name(f".dlrt-scratch-{uuid.uuid4().hex}")
            partial[key].touch()  # Unlike the CRT's, its errors name the file.
            return transfers.download(key, partial[key], progress)

        def finish(key: str, is_there: bool) -> None:
            if is_there:
                partial[key].replace(targets[key])
                del partial[key]
                on_arrival(key)

        try:
            with self._using() as (_, transfers):
                run_all(((key, start(transfers, key)) for key in targets), cancelled, finish)
        finally:
            for path in partial.values():
                path.unlink(missing_ok=True)

    def read(self, keys: Iterable[str], cancelled: threading.Event = _NEVER) -> dict[str, bytes]:
        """Keys that do not exist are left out."""
        chunks, found = {key: list[bytes]() for key in keys}, dict[str, bool]()
        with self._using() as (_, transfers):
            started = ((key, transfers.read(key, into.append)) for key, into in chunks.items())
            run_all(started, cancelled, found.__setitem__)
        return {key: b"".join(parts) for key, parts in chunks.items() if found[key]}

    def read_range(
        self, key: str, part: range, sink: Sink, cancelled: threading.Event, etag: str | None = None
    ) -> None:
        """With an `etag`, no other version will do, and so to try again is of no use."""
        sizes: list[int] = []

        def deliver(chunk: bytes) -> None:
            sink(chunk)
            sizes.append(len(chunk))

        try:
            with self._using() as (_, transfers):
                run_all(
                    [(key, transfers.read(key, deliver, part, etag))], cancelled, lambda *_: None
                )
        except S3Error as error:
            if error.code not in ("PreconditionFailed", "412"):
                raise
        if sum(sizes) != len(part):
            why = "it was deleted or replaced while it was being read."
            raise S3Error(why if etag else f"{why} Try again.", is_lasting=bool(etag))

    def create(self, key: str) -> bool:
        """Makes an empty object, and returns False if it exists."""
        try:
            with self._using() as (client, _):
                client.put_object(Bucket=self.name, Key=key, IfNoneMatch="*")
        except S3Error as error:
            if error.code in ("PreconditionFailed", "ConditionalRequestConflict"):
                return False
            raise
        return True

    def delete(self, keys: Iterable[str], prefix: str) -> None:
        """In a versioned bucket, it deletes their versions too, and those that `upload` has
        replaced, as it does a log's at every save. All are under `prefix`."""
        objects = [{"Key": key} for key in keys]
        self._written.difference_update(each["Key"] for each in objects)
        with self._using() as (client, _):
            marked = {
                each["Key"] for each in self._delete(client, objects) if each.get("DeleteMarker")
            }
        if not marked or not self._may_delete_versions:
            return
        try:
            with self._using() as (client, _):
                pages = list(self._pages(client, "list_object_versions", prefix))
                # Markers go only once all the versions have, or an object would come back.
                for kind in ("Versions", "DeleteMarkers"):
                    found = (each for page in pages for each in page.get(kind, ()))
                    doomed = [
                        {"Key": each["Key"], "VersionId": each["VersionId"]}
                        for each in found
                        if (each["Key"] in marked and kind == "DeleteMarkers")
                        or (
                            not each["IsLatest"]
                            and (each["Key"] in marked or each["Key"] in self._written)
                        )
                    ]
                    self._delete(client, doomed)
        except S3Error as error:
            if not error.is_lasting:
                raise
            self._may_delete_versions = False
            self._warn(
                f"s3://{self.name} keeps versions, so deleted checkpoints are still stored and "
                "billed. Give the role s3:ListBucketVersions and s3:DeleteObjectVersion, or add a "
                "lifecycle rule that expires noncurrent versions."
            )

    def _delete(self, client: Any, objects: Any) -> Iterable[Any]:
        deleted = []
        for start in range(0, len(objects), _KEYS_A_DELETE):
            batch = {"Objects": objects[start : start + _KEYS_A_DELETE]}
            response = client.delete_objects(Bucket=self.name, Delete=batch)
            for each in response.get("Errors", ()):
                raise client.exceptions.ClientError({"Error": each}, "DeleteObjects")
            deleted += response.get("Deleted", ())
        return deleted

    def try_multipart(self, key: str) -> None:
        """Writes an object in parts. Under KMS, that needs more permissions than a small put."""
        with self._using() as (client, _):
            where = {"Bucket": self.name, "Key": key, "ChecksumAlgorithm": "CRC32"}
            if client.meta.config.request_checksum_calculation == "when_required":
                del where["ChecksumAlgorithm"]
            upload = client.create_multipart_upload(**where)["UploadId"]
            try:
                part = client.upload_part(**where, UploadId=upload, PartNumber=1, Body=b"\n")
                listed = {name: part[name] for name in ("ETag", "ChecksumCRC32") if name in part}
                client.complete_multipart_upload(
                    Bucket=self.name,
                    Key=key,
                    UploadId=upload,
                    MultipartUpload={"Parts": [{"PartNumber": 1, **listed}]},
                )
            except Exception:
                self.abort_uploads([(key, upload)])
                raise
        self.upload({key: b"\n"})  # The CRT has its own connections and signatures.

    def unfinished_uploads(self, prefix: str) -> Iterable[tuple[str, str]]:
        """Each one's key and id. Without s3:ListBucketMultipartUploads there seem to be none."""
        try:
            with self._using() as (client, _):
                pages = self._pages(client, "list_multipart_uploads", prefix)
                return [
                    (each["Key"], each["UploadId"])
                    for page in pages
                    for each in page.get("Uploads", ())
                ]
        except S3Error as error:
            if error.is_lasting:
                return []
            raise

    def abort_uploads(self, uploads: Iterable[tuple[str, str]]) -> None:
        """A failure loses nothing, and the next job tries again."""
        for key, upload in uploads:
            with contextlib.suppress(S3Error), self._using() as (client, _):
                client.abort_multipart_upload(Bucket=self.name, Key=key, UploadId=upload)
