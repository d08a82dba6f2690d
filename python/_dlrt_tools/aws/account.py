"""AWS's clients, and what to do about their errors."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from _dlrt_tools.arguments import Refusal

# By a pattern for AWS's code, or for botocore's class.
_ADVICE = {
    "Credential|Token|AuthFailure|Signature|SSO|ProfileNotFound": (
        "Run `aws configure` or `aws sso login`, or check AWS_PROFILE. On an instance, attach an "
        "IAM role."
    ),
    "Region": "Pass --region, or set AWS_DEFAULT_REGION.",
    "Throttl|RequestLimitExceeded|SlowDown": (
        "AWS is limiting this account's requests. Wait a minute, or allow more tries with "
        "AWS_MAX_ATTEMPTS=10."
    ),
    "Insufficient.*Capacity|UnfulfillableCapacity": (
        "AWS has no capacity for that now, and no instance was started. Try a --subnet in "
        "another zone, another --type or --region, or --on-demand."
    ),
    "VcpuLimitExceeded|MaxSpotInstanceCountExceeded": (
        "The account's vCPU quota for this instance family is too low; for GPU instances it "
        "starts at 0. Request an increase in Service Quotas, under EC2. Spot instances have a "
        "separate quota."
    ),
    "AccessDenied|Unauthorized": "Add that action to the IAM policy of this user or role.",
    "NonExistentQueue|QueueDoesNotExist": (
        "Check --region and the queue's name, which is the CloudFormation stack's name followed "
        "by .fifo."
    ),
    "InvalidInstanceType": "To list this region's instance types, run: dlrt aws instances",
    "InvalidAMIID": (
        "An AMI ID is only valid in one region. To list this region's images, run: dlrt aws ami"
    ),
    "Connect": "Check --region and the network.",
}


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns boto3's errors into a `Refusal` that says what to do."""
    try:
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise Refusal(
            "this command needs boto3, which is not installed. Run: pip install boto3"
        ) from None
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        kind = (
            error.response["Error"].get("Code", "")
            if isinstance(error, ClientError)
            else type(error).__name__
        )
        advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, kind)]
        raise Refusal("\n".join([str(error), *advice[:1]])) from None


class Account:
    def __init__(self, region: str | None) -> None:
        import boto3

        self._session = boto3.Session(region_name=region or os.environ.get("AWS_REGION"))

    def client(self, service: str, region: str | None = None) -> Any:
        from botocore.config import Config

        config = Config(retries={"mode": "standard"}, connect_timeout=10, read_timeout=30)
        return self._session.client(service, region, config=config)


@contextlib.contextmanager
def ignoring(*codes: str, saying: str = "") -> Iterator[None]:
    """Passes over an error of AWS's that has one of the codes, and those words in its message."""
    from botocore.exceptions import ClientError

    try:
        yield
    except ClientError as error:
        if error.response["Error"].get("Code") not in codes or saying not in str(error):
            raise


def every(client: Any, operation: str, key: str, **request: Any) -> list[Any]:
    """From all pages of the reply."""
    return [
        item
        for page in client.get_paginator(operation).paginate(**request)
        for item in page.get(key, [])
    ]


def filters(wanted: dict[str, str]) -> list[dict[str, Any]]:
    return [{"Name": name, "Values": [value]} for name, value in wanted.items()]
