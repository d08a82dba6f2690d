"""A bucket's credentials, region and endpoint, found as the AWS CLI finds them."""

import os
import time
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

import botocore.config
import botocore.exceptions
import botocore.httpsession
import botocore.session
import botocore.utils

from _dlrt_tools.s3.errors import S3Error

_CONNECT_SECONDS = 5
_SILENT_SECONDS = 20
_ATTEMPTS = 4
_METADATA_ATTEMPTS = 5
_CREDENTIAL_LOOKUPS = 3
_CREDENTIAL_SECONDS = 5


class _NotSent(Exception):
    pass


def _instances_region() -> str | None:
    """It asks once, since off EC2 each attempt waits for a time-out."""
    if os.environ.keys() & {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"}:
        return None
    region: str | None = botocore.utils.IMDSRegionProvider(botocore.session.get_session()).provide()
    return region


def _session() -> Any:
    session = botocore.session.get_session()
    name = "metadata_service_num_attempts"
    if (
        "AWS_METADATA_SERVICE_NUM_ATTEMPTS" not in os.environ
        and name not in session.get_scoped_config()
    ):
        session.set_config_variable(name, _METADATA_ATTEMPTS)
    return session


def _credentials(session: Any) -> Any:
    """botocore does not ask again for a metadata token that comes late, so the whole lookup is
    repeated. A slow one is not, since off EC2 each waits for all of its time-outs."""
    deadline = time.monotonic() + _CREDENTIAL_SECONDS
    for _ in range(_CREDENTIAL_LOOKUPS):
        if (found := session.get_credentials()) is not None:
            return found
        if time.monotonic() > deadline:
            break
    raise botocore.exceptions.NoCredentialsError


class Connection:
    """botocore's client for the bucket's own region. Thread safe."""

    def __init__(self, bucket: str) -> None:
        self.bucket = bucket
        self._session = _session()
        self.credentials = _credentials(self._session)
        self.attempts: int = self._session.get_config_variable("max_attempts") or _ATTEMPTS
        self.ca_bundle: str = (
            self._session.get_config_variable("ca_bundle")
            or os.environ.get("REQUESTS_CA_BUNDLE")
            or botocore.httpsession.get_cert_path(True)
        )
        if not Path(self.ca_bundle).exists():
            raise S3Error(f"{self.ca_bundle} does not exist. Check AWS_CA_BUNDLE.", is_lasting=True)
        self.is_directory_bucket = bucket.endswith("--x-s3")
        self.region: str = (
            os.environ.get("AWS_REGION")
            or self._session.get_config_variable("region")
            or _instances_region()
            or "us-east-1"
        )
        self.client = self._client()
        # The CRT follows no redirect. A directory bucket has its zone in its name.
        if not self.is_directory_bucket and (own := self._own_region()) != self.region:
            self.region = own
            self.client = self._client()
        self.sends_checksums = (
            self.client.meta.config.request_checksum_calculation != "when_required"
        )
        self.root = self._root()

    def _client(self, **more: Any) -> Any:
        config = botocore.config.Config(
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_SILENT_SECONDS,
            retries={"mode": "standard", "total_max_attempts": self.attempts},
            user_agent_extra="dlrt",
            **more,
        )
        return self._session.create_client("s3", self.region, config=config)

    def _own_region(self) -> str:
        """S3 names it even to a role that may not look at the whole bucket."""
        try:
            response = self.client.head_bucket(Bucket=self.bucket)
        except botocore.exceptions.ClientError as error:
            response = error.response
            if response["ResponseMetadata"]["HTTPStatusCode"] >= 500:
                raise
        return str(
            response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", self.region)
        )

    def _root(self) -> SplitResult:
        """The URL that a key is appended to. A presigned URL would name the global endpoint, so
        this is that of a request which is stopped before it is sent."""

        def stop(request: Any, **_: Any) -> None:
            raise _NotSent(request.url)

        unsigned = self._client(signature_version=botocore.UNSIGNED)
        unsigned.meta.events.register("before-send", stop)
        try:
            unsigned.get_object(Bucket=self.bucket, Key="k")
        except _NotSent as stopped:
            url: SplitResult = urlsplit(str(stopped))
        return url._replace(path=url.path.removesuffix("k"), query="")
