"""What the commands do on S3. The client is imported on first use, since that takes a while."""

import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _dlrt_tools.s3.bucket import Bucket


def open_url(url: str) -> tuple["Bucket", str]:
    """The bucket, and the key with no slash at its end."""
    from _dlrt_tools.s3.bucket import Bucket, split_url

    name, key = split_url(url)
    return Bucket(name), key


def download_object(url: str, file: Path) -> None:
    """Makes no file if there is no such object."""
    bucket, key = open_url(url)
    bucket.download({key: file})


def download_prefix(url: str, folder: Path) -> None:
    bucket, key = open_url(url)
    bucket.download(
        {each.key: folder / each.key[len(key) + 1 :] for each in bucket.objects(f"{key}/")}
    )


def upload_folder(folder: Path, url: str) -> None:
    """The files that are directly in it."""
    bucket, key = open_url(url)
    bucket.upload({f"{key}/{each.name}": str(each) for each in folder.iterdir()})


def scratch_under(place: str) -> str:
    """A name that nothing has yet, in a directory or under an S3 prefix."""
    return f"{place.rstrip('/')}/dlrt-scratch-{uuid.uuid4().hex}"


def delete_scratch(place: str) -> None:
    if not place.startswith("s3://"):
        shutil.rmtree(place, ignore_errors=True)
        return
    bucket, key = open_url(place)
    bucket.delete([each.key for each in bucket.objects(f"{key}/")], f"{key}/")
    bucket.abort_uploads(bucket.unfinished_uploads(f"{key}/"))
