import os
import uuid

# Before anything is imported, and for every child process: no test may reach a real service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("AWS_EC2_METADATA_SERVICE_ENDPOINT", None)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side.

import logging

import hypothesis
import pytest

import dlrt
import namespaces
import s3
from helpers import seed_everything

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    seed_everything(0)


@pytest.fixture
def run(tmp_path):
    """A run's directory, which does not exist yet."""
    return tmp_path / "run"


@pytest.fixture
def server():
    with dlrt.testing.MetadataServer() as metadata:
        yield metadata


@pytest.fixture
def watcher(server):
    with dlrt.SpotWatcher(endpoint=server.endpoint, interval=0.01) as spot:
        yield spot


@pytest.fixture
def hosts():
    with namespaces.two_hosts() as made:
        yield made


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("s3")) as found:
        yield found


@pytest.fixture
def link(s3_server, monkeypatch):
    """The way to the S3 server, which all clients in the test take."""
    with s3.Proxy(s3_server) as proxy:
        s3.use(monkeypatch, proxy.endpoint)
        yield proxy
        proxy.shutdown()


@pytest.fixture
def bucket(link):
    """A new prefix, with characters that a shell would act on."""
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}/-a b'$(c)[1]é"


def pytest_collection_modifyitems(items):
    """The slow go first, so that no core is left waiting for them at the end."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(autouse=True)
def log_level():
    """A command that a test runs in this process may lower the log's level."""
    level = logging.getLogger("dlrt").level
    yield
    logging.getLogger("dlrt").setLevel(level)
