"""What went wrong, whether trying again could help, and what the user can do."""

import contextlib
import re
from collections.abc import Iterator

import botocore.exceptions
from awscrt.exceptions import AwsCrtError
from awscrt.s3 import S3ResponseError

_PERMISSIONS = (
    "The role needs s3:ListBucket, s3:GetObject, s3:PutObject, s3:DeleteObject and "
    "s3:AbortMultipartUpload."
)
_KMS = "The bucket is encrypted with KMS, so the role needs kms:GenerateDataKey and kms:Decrypt."
_KEYS = "Check the access key and its secret, or AWS_PROFILE."
_LASTING = {
    "AccessDenied": _PERMISSIONS,
    "AllAccessDisabled": _PERMISSIONS,
    "403": _PERMISSIONS,
    "NoSuchBucket": "Check the bucket's name, or create it.",
    "InvalidBucketName": "Check the bucket's name.",
    "InvalidAccessKeyId": _KEYS,
    "SignatureDoesNotMatch": _KEYS,
    "NotImplemented": "The server must support multipart uploads and conditional writes.",
}
_PASSING = {
    "ExpiredToken": "Renew the credentials. dlrt reads them again for each attempt.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "SlowDown": "S3 is throttling requests to this prefix.",
}
_CERTIFICATE = "If the server has a private certificate, set AWS_CA_BUNDLE to its authority's file."
_NETWORK = "Check the network, the region and AWS_ENDPOINT_URL."


class S3Error(OSError):
    def __init__(self, message: str, code: str = "", is_lasting: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.is_lasting = is_lasting

    @property
    def is_missing_key(self) -> bool:
        return self.code in ("NoSuchKey", "404")


def _refusal(operation: str, code: str, said: str) -> S3Error:
    is_kms = code.startswith("KMS.") or "kms:" in said
    advice = _KMS if is_kms else _LASTING.get(code) or _PASSING.get(code, "")
    message = f"S3 refused {operation} with {code}: {said.rstrip('.')[:400]}. {advice}".strip()
    return S3Error(message, code, (is_kms and "Throttl" not in code) or code in _LASTING)


def _element(body: bytes | None, name: str) -> str:
    found = re.search(f"<{name}>(.*?)</{name}>", (body or b"").decode(errors="replace"), re.DOTALL)
    return found[1] if found else ""


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns the errors of botocore and of the CRT into `S3Error`s."""
    try:
        yield
    except botocore.exceptions.ClientError as error:
        said = error.response.get("Error", {})
        raise _refusal(
            error.operation_name, said.get("Code", ""), said.get("Message", "")
        ) from None
    except S3ResponseError as error:
        code = _element(error.body, "Code") or str(error.status_code)
        said = _element(error.body, "Message") or error.message
        raise _refusal(error.operation_name or "a transfer", code, said) from None
    except botocore.exceptions.NoCredentialsError:
        raise S3Error(
            "there are no AWS credentials. Give the instance a role, or set AWS_PROFILE."
        ) from None
    except (botocore.exceptions.ProfileNotFound, botocore.exceptions.ParamValidationError) as error:
        raise S3Error(f"{error}.", is_lasting=True) from None
    except botocore.exceptions.SSLError as error:
        raise S3Error(f"{str(error).rstrip('.')}. {_CERTIFICATE}") from None
    except (botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError) as error:
        raise S3Error(f"{str(error).rstrip('.')}. {_NETWORK}") from None
    except botocore.exceptions.BotoCoreError as error:
        raise S3Error(str(error)) from None
    except AwsCrtError as error:
        is_local = "FILE" in error.name or "NO_SPACE" in error.name or "PERMISSION" in error.name
        advice = "Check the local disk." if is_local else _NETWORK
        raise S3Error(f"{error.message.rstrip('.')} ({error.name}). {advice}") from None
