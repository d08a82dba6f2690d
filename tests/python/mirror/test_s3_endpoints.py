"""Where the client would send requests. It sends none."""

import pytest

import s3
from _dlrt_tools.s3.connection import Connection


@pytest.mark.parametrize(
    ("bucket", "root"),
    [
        ("runs", "https://runs.s3.af-south-1.amazonaws.com/"),
        ("my.runs", "https://s3.af-south-1.amazonaws.com/my.runs/"),
        (
            "a--usw2-az1--x-s3",
            "https://a--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com/",
        ),
    ],
)
def test_transfers_go_to_the_buckets_regional_endpoint(bucket, root, monkeypatch):
    def refuse(*_):
        raise AssertionError("a request was about to be sent")

    s3.use(monkeypatch, "http://127.0.0.1:1")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    monkeypatch.setattr("botocore.httpsession.URLLib3Session.send", refuse)
    monkeypatch.setattr(Connection, "_own_region", lambda self: "af-south-1")
    assert Connection(bucket).root.geturl() == root
