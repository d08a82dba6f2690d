"""Small objects under a prefix in S3."""

from typing import Any

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import Account, every, ignoring


class Prefix:
    def __init__(self, account: Account, url: str) -> None:
        self.bucket, _, self._prefix = url.removeprefix("s3://").partition("/")
        if not url.startswith("s3://") or not self.bucket:
            raise Refusal(f"{url} is not like s3://bucket/prefix")
        self.s3 = account.client("s3")

    def key(self, name: str) -> str:
        return f"{self._prefix.rstrip('/')}/{name}".lstrip("/")

    def at(self, name: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key(name)}

    def put(self, name: str, body: Any = b"", **more: Any) -> None:
        self.s3.put_object(**self.at(name), Body=body, **more)

    def get(self, name: str) -> bytes | None:
        with ignoring("NoSuchKey"):
            return bytes(self.s3.get_object(**self.at(name))["Body"].read())
        return None

    def files(self, folder: str) -> list[str]:
        """The names directly in a folder, ascending."""
        return [each["Key"].rpartition("/")[2] for each in self._list(folder, "Contents")]

    def folders(self) -> list[str]:
        return [each["Prefix"].split("/")[-2] for each in self._list("", "CommonPrefixes")]

    def _list(self, folder: str, kind: str) -> list[Any]:
        prefix = self.key(folder and f"{folder}/")
        return every(
            self.s3, "list_objects_v2", kind, Bucket=self.bucket, Prefix=prefix, Delimiter="/"
        )
