import boto3
import pytest

import made_up_aws
import s3


@pytest.fixture(scope="session")
def moto_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("moto")


@pytest.fixture(scope="session")
def moto(moto_folder):
    with made_up_aws.moto(moto_folder) as endpoint:
        yield endpoint


@pytest.fixture
def aws(moto, monkeypatch):
    """Gives a client of moto by a service's name. Every other client in the test goes there too."""
    s3.use(monkeypatch, moto)
    with made_up_aws.PriceList() as prices:
        monkeypatch.setenv("AWS_ENDPOINT_URL_PRICING", prices.endpoint)
        yield boto3.Session().client
        prices.shutdown()


@pytest.fixture
def scripted(monkeypatch):
    with made_up_aws.ScriptedEc2() as server:
        s3.use(monkeypatch, server.endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
        yield server
        server.shutdown()
