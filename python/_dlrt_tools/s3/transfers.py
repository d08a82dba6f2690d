"""Uploads and downloads on AWS's Common Runtime, which splits them over many connections."""

import concurrent.futures
import io
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from awscrt import auth, http, s3
from awscrt.io import ClientTlsContext, TlsContextOptions

from _dlrt_tools.s3.connection import Connection
from _dlrt_tools.s3.errors import S3Error, explained

_PART_BYTES = 8 << 20
_MEMORY_BYTES = 1 << 30
_GIGABITS = 20
"""The throughput to aim for, which decides the number of connections."""
_OBJECTS_AT_ONCE = 64
_ABORT_SECONDS = 5

Progress = Callable[[int], object]
Sink = Callable[[bytes], object]
Content = str | bytes | tuple[io.RawIOBase, int]
"""A file's path, the bytes themselves, or a stream and its length."""


class Transfers:
    """Thread safe. Each method starts one transfer, for `run_all` to wait for."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        provider = auth.AwsCredentialsProvider.new_delegate(self._credentials)
        signing = s3.create_default_s3_signing_config(
            region=connection.region, credential_provider=provider
        )
        if connection.is_directory_bucket:
            signing = signing.replace(
                algorithm=auth.AwsSigningAlgorithm.V4_S3EXPRESS, service="s3express"
            )
        is_secure, tls = connection.root.scheme == "https", None
        if is_secure:  # It trusts what botocore does.
            options = TlsContextOptions()
            options.override_default_trust_store_from_path(ca_filepath=connection.ca_bundle)
            tls = ClientTlsContext(options).new_connection_options()
        retries = s3.S3RetryConfig(
            max_retries=connection.attempts - 1,
            backoff_scale_factor_ms=200,
            retry_mode=s3.S3RetryMode.EXPONENTIAL_BACKOFF
            if connection.attempts > 1
            else s3.S3RetryMode.NONE,
        )
        self._client = s3.S3Client(
            region=connection.region,
            signing_config=signing,
            tls_mode=s3.S3RequestTlsMode.ENABLED if is_secure else s3.S3RequestTlsMode.DISABLED,
            tls_connection_options=tls,
            part_size=_PART_BYTES,
            memory_limit=_MEMORY_BYTES,
            throughput_target_gbps=_GIGABITS,
            enable_s3express=connection.is_directory_bucket,
            retry_config=retries,
        )

    def _credentials(self) -> auth.AwsCredentials:
        """botocore renews those of a role before they expire."""
        now = self._connection.credentials.get_frozen_credentials()
        return auth.AwsCredentials(now.access_key, now.secret_key, now.token)

    def _request(self, method: str, key: str, *headers: tuple[str, str]) -> http.HttpRequest:
        root = self._connection.root
        sent = http.HttpHeaders([("Host", root.netloc), *headers])
        return http.HttpRequest(method, root.path + quote(key), sent)

    def upload(self, key: str, content: Content) -> s3.S3Request:
        stream: Any = None
        if isinstance(content, str):
            size = Path(content).stat().st_size
        else:
            stream, size = (
                content if isinstance(content, tuple) else (io.BytesIO(content), len(content))
            )
        request = self._request("PUT", key, ("Content-Length", str(size)))
        if stream is not None:
            request.body_stream = stream
        checksum = s3.S3ChecksumConfig(s3.S3ChecksumAlgorithm.CRC32, s3.S3ChecksumLocation.TRAILER)
        return self._client.make_request(
            type=s3.S3RequestType.PUT_OBJECT,
            request=request,
            send_filepath=content if isinstance(content, str) else None,
            checksum_config=checksum if self._connection.sends_checksums and size else None,
        )

    def download(self, key: str, file: Path, progress: Progress | None) -> s3.S3Request:
        return self._client.make_request(
            type=s3.S3RequestType.GET_OBJECT,
            request=self._request("GET", key),
            recv_filepath=str(file),
            on_progress=progress,
        )

    def read(
        self, key: str, sink: Sink, part: range | None = None, etag: str | None = None
    ) -> s3.S3Request:
        """Gives `sink` the object's bytes, or that part of them, in order."""
        headers = [] if part is None else [("Range", f"bytes={part.start}-{part.stop - 1}")]
        headers += [("If-Match", etag)] if etag else []
        return self._client.make_request(
            type=s3.S3RequestType.GET_OBJECT,
            request=self._request("GET", key, *headers),
            on_body=lambda chunk, **_: sink(chunk),
        )


def _was_found(transfer: concurrent.futures.Future[Any]) -> bool:
    try:
        with explained():
            transfer.result()
    except S3Error as error:
        # The CRT asks for an object's first part, and knows only AWS's way to say that it is empty.
        if error.code != "InvalidRange" and not error.is_missing_key:
            raise
        return not error.is_missing_key
    return True


def run_all(
    transfers: Iterable[tuple[str, s3.S3Request]],
    cancelled: threading.Event,
    on_done: Callable[[str, bool], object],
) -> None:
    """Takes transfers from a lazy iterable as there is room. `on_done` is given each one's key, and
    whether that exists. After an error, none is left running, so none writes to a file any more.
    """
    running: dict[concurrent.futures.Future[Any], tuple[str, s3.S3Request]] = {}

    def wait_for_fewer_than(count: int) -> None:
        while len(running) >= count:
            if cancelled.is_set():
                raise S3Error("the transfer was cancelled")
            for future in concurrent.futures.wait(running, 0.02, "FIRST_COMPLETED").done:
                key, _ = running.pop(future)
                on_done(key, _was_found(future))

    try:
        for key, request in transfers:
            running[request.finished_future] = key, request
            wait_for_fewer_than(_OBJECTS_AT_ONCE)
        wait_for_fewer_than(1)
    finally:
        for _, request in running.values():
            request.cancel()  # That also aborts a multipart upload.
        concurrent.futures.wait(running, _ABORT_SECONDS)
