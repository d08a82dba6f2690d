import boto3
import pytest

import made_up_aws
import s3


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with made_up_aws.moto(tmp_path_factory.mktemp("moto")) as endpoint:
        yield endpoint


@pytest.fixture
def aws(moto, monkeypatch):
    """Gives a client of moto by a service's name. Every other client in the test goes there too."""
    s3.use(monkeypatch, moto)
    return boto3.Session().client


@pytest.fixture
def scripted(monkeypatch):
    with made_up_aws.ScriptedEc2() as server:
        s3.use(monkeypatch, server.endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
        yield server
        server.shutdown()
