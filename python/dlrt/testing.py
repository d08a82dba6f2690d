"""A stand-in for EC2's metadata service, to test how a script takes a notice."""

import collections
import json
import secrets
import socketserver
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from typing import Any, Literal

__all__ = ["MetadataServer"]

_ROOT = "/latest/meta-data/"


class MetadataServer:
    """A fake EC2 metadata service, for testing how a script handles a preemption notice.

    It serves IMDSv2 on a free loopback port until `close()`, and can be used as a context manager.
    Pass `endpoint` to `SpotWatcher`, or to a child process as `AWS_EC2_METADATA_SERVICE_ENDPOINT`.
    The attributes may be changed while it runs.

    Args:
        require_token: Whether requests need an IMDSv2 token. False also allows IMDSv1.
        token_requests: What to do with a request for a token: "answer", "refuse", or "hang", which
            is what a container sees when the instance's hop limit is 1.
    """

    def __init__(
        self,
        *,
        require_token: bool = True,
        token_requests: Literal["answer", "hang", "refuse"] = "answer",
    ) -> None:
        self.require_token = require_token
        """Whether requests need an IMDSv2 token."""
        self.token_requests = token_requests
        """What to do with a request for a token."""
        self.failure: int | None = None
        """If set, every request gets this HTTP status, such as 429."""
        self.requests: collections.deque[tuple[str, str, int]] = collections.deque(maxlen=10_000)
        """The method, path and status of the latest requests."""
        self._bodies: dict[str, str] = {}
        self._tokens: dict[str, float] = {}
        self._closed = threading.Event()
        self._server = _Server(self)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def endpoint(self) -> str:
        """The server's URL, as `http://127.0.0.1:PORT`."""
        return f"http://127.0.0.1:{self._server.server_address[1]}"

    def interrupt(self, action: str = "terminate", seconds: float = 120) -> None:
        """Posts a spot interruption notice.

        Args:
            action: What will happen to the instance: "terminate", "stop" or "hibernate".
            seconds: The time from now until it happens.
        """
        self.put("spot/instance-action", json.dumps({"action": action, "time": _stamp(seconds)}))

    def rebalance(self) -> None:
        """Posts a rebalance recommendation, which warns that an interruption has become likely."""
        self.put("events/recommendations/rebalance", json.dumps({"noticeTime": _stamp(0)}))

    def schedule_maintenance(self, seconds: float, state: str = "active") -> None:
        """Posts a scheduled reboot.

        Args:
            seconds: The time from now until the reboot starts.
            state: The event's state: "active", "completed" or "canceled".
        """
        start = formatdate(time.time() + seconds, usegmt=True).split(", ")[1].lstrip("0")
        event = {"Code": "system-reboot", "State": state, "NotBefore": start}
        self.put("events/maintenance/scheduled", json.dumps([event]))

    def set_lifecycle_state(self, state: str) -> None:
        """Sets the instance's Auto Scaling target lifecycle state.

        Args:
            state: The state, such as "InService" or "Terminated".
        """
        self.put("autoscaling/target-lifecycle-state", state)

    def put(self, path: str, body: str) -> None:
        """Serves any text at a metadata path.

        Args:
            path: The path below `/latest/meta-data/`, such as "instance-life-cycle".
            body: The text of the response.
        """
        self._bodies[_ROOT + path] = body

    def clear(self) -> None:
        """Removes every notice and everything given to `put`, as on a new instance."""
        self._bodies.clear()

    def revoke_tokens(self) -> None:
        """Makes every token issued so far invalid."""
        self._tokens.clear()

    def close(self) -> None:
        """Stops the server and frees its port."""
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> "MetadataServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _issue_token(self, path: str, lifetime: str) -> tuple[int, str]:
        if self.token_requests == "hang":
            self._closed.wait()
        if path != "/latest/api/token" or self.token_requests != "answer":
            return 403, ""
        if not (lifetime.isdecimal() and 1 <= int(lifetime) <= 21600):
            return 400, ""
        token = secrets.token_urlsafe()
        self._tokens[token] = time.monotonic() + int(lifetime)
        return 200, token

    def _read(self, path: str, token: str | None) -> tuple[int, str]:
        if self.require_token if token is None else self._tokens.get(token, 0) < time.monotonic():
            return 401, ""
        body = self._bodies.get(path)
        return (404, "<html><h1>404 - Not Found</h1></html>") if body is None else (200, body)


def _stamp(seconds_ahead: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds_ahead))


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, owner: MetadataServer) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.owner = owner


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:  # The client was killed, or gave up.
            self.close_connection = True

    def do_PUT(self) -> None:
        lifetime = self.headers.get("X-aws-ec2-metadata-token-ttl-seconds", "")
        self._reply(*self.server.owner._issue_token(self.path, lifetime))

    def do_GET(self) -> None:
        token = self.headers.get("X-aws-ec2-metadata-token")
        self._reply(*self.server.owner._read(self.path, token))

    def _reply(self, status: int, body: str) -> None:
        if failure := self.server.owner.failure:
            status, body = failure, ""
        self.server.owner.requests.append((self.command, self.path, status))
        data = body.encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests go to `MetadataServer.requests`, not to stderr."""
