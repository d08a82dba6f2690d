"""The helper process of cpp/src/storage/s3_client.cpp, which describes the protocol.

It has its own interpreter, so it takes no GIL from the trainer, and the loader's forks cannot
break the CRT's threads.
"""

import contextlib
import io
import json
import os
import select
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from _dlrt_tools.s3.bucket import Bucket
from _dlrt_tools.s3.errors import S3Error

_CONTROL = 3
_LENGTH = struct.Struct("<Q")
_LOOK_SECONDS = 0.1
_PARTING_SECONDS = 1
"""How long transfers get to abort their multipart uploads once the trainer is gone."""

Blobs = Sequence[bytes]


def _receive(line: socket.socket) -> list[bytes]:
    """It reads nothing beyond the request, since a stream may follow."""

    def number() -> int:
        return int(*_LENGTH.unpack(line.recv(_LENGTH.size, socket.MSG_WAITALL)))

    return [
        line.recv(size, socket.MSG_WAITALL) if (size := number()) else b"" for _ in range(number())
    ]


def _send_chunk(line: socket.socket, chunk: bytes) -> None:
    if chunk:
        line.sendall(_LENGTH.pack(len(chunk)))
        line.sendall(chunk)


def _send_reply(line: socket.socket, blobs: Blobs) -> None:
    parts = (part for blob in blobs for part in (_LENGTH.pack(len(blob)), blob))
    line.sendall(b"".join([_LENGTH.pack(0), _LENGTH.pack(len(blobs)), *parts]))


class _Stream(io.RawIOBase):
    """So many bytes from a socket. If they end early it fails, so that no short object is made."""

    def __init__(self, line: socket.socket, size: int) -> None:
        self._line, self._left = line, size

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._left)
        if wanted and self._line.recv_into(buffer, wanted, socket.MSG_WAITALL) < wanted:
            raise EOFError
        self._left -= wanted
        return wanted


def _perform(
    bucket: Bucket,
    request: Any,
    blobs: list[bytes],
    line: socket.socket,
    cancelled: threading.Event,
) -> tuple[Any, Blobs]:
    """Keys in requests and replies are relative to the request's prefix."""
    prefix = request["prefix"]
    keys = [prefix + key for key in request.get("keys", ())]
    result: Any = None
    match request["operation"]:
        case "list":
            found = bucket.objects(prefix, cancelled)
            result = [
                (each.key[len(prefix) :], each.size, int(each.modified * 1e9)) for each in found
            ]
        case "list_versions":
            found = bucket.objects(prefix, cancelled, is_deep=request["is_deep"])
            result = sorted((each.key[len(prefix) :], each.size, each.etag) for each in found)
        case "read_version":
            part = range(request["offset"], request["offset"] + request["bytes"])
            bucket.read_range(prefix, part, partial(_send_chunk, line), cancelled, request["etag"])
        case "size":
            result = getattr(bucket.find(keys[0]), "size", None)
        case "put_stream":
            bucket.upload({keys[0]: (_Stream(line, request["bytes"]), request["bytes"])}, cancelled)
        case "read_range":
            part = range(request["offset"], request["offset"] + request["bytes"])
            bucket.read_range(keys[0], part, partial(_send_chunk, line), cancelled)
        case "put":
            kinds = zip(request["are_files"], blobs, strict=True)
            contents = (os.fsdecode(blob) if is_file else blob for is_file, blob in kinds)
            bucket.upload(dict(zip(keys, contents, strict=True)), cancelled)
        case "get":
            directory = Path(os.fsdecode(blobs[0]))
            bucket.download({key: directory / key[len(prefix) :] for key in keys}, cancelled)
        case "read":
            texts = bucket.read(keys, cancelled)
            return [key[len(prefix) :] for key in texts], list(texts.values())
        case "create":
            result = bucket.create(keys[0])
        case "remove":
            bucket.delete(keys, prefix)
        case "try_multipart":
            bucket.try_multipart(keys[0])
        case "unfinished_uploads":
            result = [
                (key[len(prefix) :], upload) for key, upload in bucket.unfinished_uploads(prefix)
            ]
        case "abort_uploads":
            bucket.abort_uploads(zip(keys, request["uploads"], strict=True))
    return result, []


def _is_running(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


class _Call(NamedTuple):
    line: socket.socket
    cancelled: threading.Event
    answered: futures.Future[None]


class _Server:
    def __init__(self) -> None:
        self._buckets: dict[str, Bucket] = {}
        self._warnings: list[str] = []
        self._threads = futures.ThreadPoolExecutor(sys.maxsize)  # No call waits for another.

    def _answer(self, line: socket.socket, cancelled: threading.Event) -> None:
        with line, contextlib.suppress(OSError, struct.error):  # The caller has hung up.
            try:
                _send_reply(line, self._reply(line, cancelled))
            finally:
                line.shutdown(socket.SHUT_RDWR)  # `serve` has a copy, which it then closes.

    def _reply(self, line: socket.socket, cancelled: threading.Event) -> Blobs:
        head, *blobs = _receive(line)
        request, reply = json.loads(head), dict[str, Any]()
        name = request["bucket"]
        bucket = self._buckets.setdefault(name, Bucket(name, self._warnings.append))
        answer: Blobs = []
        try:
            reply["result"], answer = _perform(bucket, request, blobs, line, cancelled)
        except S3Error as error:
            reply = {"error": str(error), "is_lasting": error.is_lasting}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}", "is_lasting": False}
        reply["warnings"] = self._warnings[:]
        del self._warnings[: len(reply["warnings"])]
        return [json.dumps(reply, ensure_ascii=False).encode(errors="replace"), *answer]

    def _start(self, descriptor: int) -> _Call:
        line, cancelled = socket.socket(fileno=descriptor), threading.Event()
        line.set_inheritable(False)
        return _Call(line, cancelled, self._threads.submit(self._answer, line.dup(), cancelled))

    def serve(self, trainer: int) -> None:
        control, events = socket.socket(fileno=_CONTROL), select.epoll()
        control.set_inheritable(False)
        events.register(control, select.EPOLLIN)
        calls: dict[int, _Call] = {}
        unanswered: set[futures.Future[None]] = set()
        is_open, next_look = True, 0.0
        while is_open:
            for descriptor, _ in events.poll(_LOOK_SECONDS):
                if ended := calls.pop(descriptor, None):
                    ended.cancelled.set()
                    events.unregister(descriptor)
                    ended.line.close()
                elif handed := socket.recv_fds(control, 1, 1)[1]:
                    call = calls[handed[0]] = self._start(handed[0])
                    events.register(call.line, select.EPOLLRDHUP)
                    unanswered.add(call.answered)
                    call.answered.add_done_callback(unanswered.discard)
                else:
                    is_open = False
            # The trainer's forked workers may hold its end of the socket open after its death.
            if is_open and time.monotonic() >= next_look:
                is_open, next_look = _is_running(trainer), time.monotonic() + _LOOK_SECONDS
        for call in calls.values():
            call.cancelled.set()
        futures.wait(unanswered.copy(), _PARTING_SECONDS)


def main(trainer: int) -> None:
    try:
        _Server().serve(trainer)
    except Exception:
        traceback.print_exc()  # The trainer reads it.
    os._exit(0)  # Without waiting for a thread that a silent server holds.
