"""moto on loopback, and a server that gives the replies that moto cannot."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import s3
from helpers import eventually
from launching import free_port

DLRT = Path(sys.executable).with_name("dlrt")


def _image(number, name, owner="898082745236"):
    made = f"{name[-8:-4]}-{name[-4:-2]}-{name[-2:]}T00:00:00.000Z"
    return dict(
        ami_id=f"ami-{number:08x}",
        name=name,
        description=name,
        creation_date=made,
        owner_id=owner,
        state="available",
        public=True,
        architecture="x86_64",
        virtualization_type="hvm",
        hypervisor="xen",
        root_device_name="/dev/sda1",
        root_device_type="ebs",
        image_type="machine",
        image_location=name,
        platform=None,
        sriov="simple",
    )


_DLAMI = "Deep Learning OSS Nvidia Driver AMI GPU PyTorch"
IMAGES = [
    _image(1, f"{_DLAMI} 2.11 (Ubuntu 24.04) 20260401"),
    _image(2, f"{_DLAMI} 2.11 (Ubuntu 24.04) 20261201"),
    _image(3, f"{_DLAMI} 2.11 (Amazon Linux 2023) 20261101"),
    _image(4, "Deep Learning OSS NVIDIA Driver AMI GPU PyTorch 2.13 (Ubuntu 26.04) 20261001"),
    _image(5, f"{_DLAMI} 2.1.0 (Ubuntu 20.04) 20240101"),
    _image(7, "RHEL-8.10.0_HVM-x86_64-Hourly2-GP3-20260601", owner="309956199498"),
    _image(8, "dlrt-20261224", owner="123456789012"),
]


@contextlib.contextmanager
def moto(folder):
    """Gives its endpoint. The calls that it gets are in calls.jsonl."""
    (folder / "images.json").write_text(json.dumps(IMAGES))
    port = free_port()
    server = Path(__file__).with_name("recording_moto.py")
    command = [sys.executable, server, str(port), folder / "calls.jsonl"]
    variables = os.environ | {"MOTO_AMIS_PATH": str(folder / "images.json")}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=variables, stdout=log, stderr=log) as process,
    ):
        try:
            eventually(lambda: process.poll() is not None or s3.listens(port), 120)
            assert process.poll() is None, (folder / "log").read_text()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


class PriceList(HTTPServer):
    """Every instance costs $360 an hour on demand, so that seconds show."""

    class Replier(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            term = {"priceDimensions": {"b": {"pricePerUnit": {"USD": "360.0000000000"}}}}
            product = json.dumps({"terms": {"OnDemand": {"a": term}}})
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"PriceList": [product]}).encode())

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Replier)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class ScriptedEc2(HTTPServer):
    """Answers each action with its `replies` in turn, and then with the last one again."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Replier)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.replies, self.requests = {}, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, action, xml):
        self.replies.setdefault(action, []).append((200, f"<Response>{xml}</Response>"))

    def add_error(self, action, status, code):
        error = f"<Error><Code>{code}</Code><Message>Made up.</Message></Error>"
        self.replies.setdefault(action, []).append(
            (status, f"<Response><Errors>{error}</Errors></Response>")
        )


class _Replier(BaseHTTPRequestHandler):
    def do_POST(self):
        request = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.server.requests.append(request)
        replies = self.server.replies[request["Action"]]
        status, body = replies.pop(0) if replies[1:] else replies[0]
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
