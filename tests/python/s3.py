"""A real S3 server on loopback, and a proxy before it that can fail."""

import contextlib
import json
import os
import re
import select
import shutil
import socket
import socketserver
import struct
import subprocess
import threading
import time

import pytest

from helpers import ROOT, eventually

BUCKET = "runs"
_USERS = {"owner": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def tool(name):
    found = shutil.which(name, path=f"{ROOT / 'build/s3/bin'}{os.pathsep}{os.environ['PATH']}")
    return found or pytest.skip(f"{name} is not installed: see CONTRIBUTING.md")


def variables(endpoint):
    """Nothing of the user's own AWS set-up may show through."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "owner",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


def use(monkeypatch, endpoint):
    for name in [name for name in os.environ if name.startswith(("AWS_", "S3_"))]:
        monkeypatch.delenv(name)
    for name, value in variables(endpoint).items():
        monkeypatch.setenv(name, value)


@contextlib.contextmanager
def server(folder):
    """Gives the port."""
    weed = tool("weed")
    users = [
        {"name": name, "actions": actions, "credentials": [dict(accessKey=name, secretKey="dummy")]}
        for name, actions in _USERS.items()
    ]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    with contextlib.ExitStack() as probes:
        ports = {
            name: probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in _PORTS
        }
    words = [weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-volume.max=100"]
    words += ["-master.telemetry=false", "-s3", "-s3.config=users.json", "-s3.port.iceberg=0"]
    words += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    # Its default of seven volumes can hold up the first writes for seconds.
    settings = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(words, cwd=folder, env=settings, stdout=log, stderr=log) as process,
    ):
        try:
            eventually(lambda: process.poll() is not None or listens(ports["s3.port"]), 120)
            assert process.poll() is None, (folder / "log").read_text()
            client(endpoint).create_bucket(Bucket=BUCKET)
            # SeaweedFS can fail its first writes if they come together.
            client(endpoint).put_object(Bucket=BUCKET, Key="first", Body=b"x")
            yield ports["s3.port"]
        finally:
            process.kill()


def client(endpoint=None):
    """Another client than dlrt's, by default through the test's proxy."""
    import boto3

    keys = dict(aws_access_key_id="owner", aws_secret_access_key="dummy")
    url = endpoint or os.environ["AWS_ENDPOINT_URL"]
    return boto3.Session().client("s3", "us-east-1", endpoint_url=url, **keys)


def at(url):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return dict(Bucket=bucket, Key=key)


def put(url, data):
    client().put_object(**at(url), Body=data)


def keys(url):
    """Of the objects under a prefix, without it."""
    bucket, prefix = at(url + "/").values()
    found = client().list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
    return [each["Key"].removeprefix(prefix) for each in found]


def unfinished(url):
    bucket, prefix = at(url + "/").values()
    found = client().list_multipart_uploads(Bucket=bucket, Prefix=prefix).get("Uploads", [])
    return [each["Key"].removeprefix(prefix) for each in found]


def response(status, body="", **headers):
    lines = [f"HTTP/1.1 {status} Scripted", f"Content-Length: {len(body)}", "Connection: close"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return ("\r\n".join(lines) + "\r\n\r\n" + body).encode()


def refusal(status, code, message="Scripted"):
    return response(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>")


SILENCE = b""
RESET = object()


def clients_of(process):
    """The ids of its S3 helper processes."""
    found = subprocess.run(
        ["pgrep", "-P", str(process), "-f", "_dlrt_tools.s3"], stdout=subprocess.PIPE
    )
    return list(map(int, found.stdout.split()))


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Proxy(socketserver.ThreadingTCPServer):
    """Counts the bytes each way, and drops every connection once `allowance` is spent.

    `script` is given each request's head, and may return an answer in place of the server's. Each
    request is held up by `delay`, and each connection carries `rate` bytes a second.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = ("127.0.0.1", port)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.sent = self.received = 0
        self.allowance = float("inf")
        self.cuts = 0
        self.script = lambda head: None
        self.delay, self.rate = 0, float("inf")
        self.transfers = []
        """For each request, when it began and when its last byte passed."""
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def cut_after(self, count):
        self.allowance = self.sent + count

    def mend(self):
        self.allowance = float("inf")
        self.script = lambda head: None

    def restart(self):
        """Mends it, and drops the connections that wait for an answer."""
        cuts = self.cuts
        self.cut_after(-1)
        eventually(lambda: self.cuts > cuts)
        time.sleep(0.1)  # Each connection looks twice in that time.
        self.mend()

    def mean_busy_connections(self):
        """Since the last call."""
        spans, self.transfers = self.transfers, []
        whole = max(end for _, end in spans) - min(start for start, _ in spans)
        return sum(end - start for start, end in spans) / whole


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        near, proxy, span, due = self.request, self.server, [0, 0], 0
        with socket.create_connection(proxy.upstream) as far, contextlib.suppress(OSError):
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while proxy.sent <= proxy.allowance:
                # With a time-out, so that a connection that waits for the server is dropped too.
                for source in select.select([near, far], [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 18)):
                        return
                    if source is near and re.match(rb"(GET|PUT|POST|HEAD|DELETE) /", data):
                        head = data.partition(b"\r\n\r\n")[0].decode()
                        if (answer := proxy.script(head)) is not None:
                            return self.answer(answer)
                        proxy.transfers.append(span := [time.monotonic()] * 2)
                        time.sleep(proxy.delay)
                    with proxy.lock:
                        proxy.sent += len(data) if source is near else 0
                        proxy.received += len(data) if source is far else 0
                    if proxy.sent <= proxy.allowance:
                        (far if source is near else near).sendall(data)
                    due = max(due, time.monotonic() - 0.01) + len(data) / proxy.rate
                    time.sleep(max(due - time.monotonic(), 0))
                    span[1] = time.monotonic()
            self.answer(RESET)

    def answer(self, answer):
        if answer is RESET:  # That also ends a client that is sending.
            self.server.cuts += 1
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return self.request.close()
        self.request.sendall(answer)
        while self.server.sent <= self.server.allowance:
            if select.select([self.request], [], [], 0.05)[0] and not self.request.recv(1 << 18):
                return None
        return self.answer(RESET)
