"""`dlrt index`."""

import tempfile
from pathlib import Path

from tqdm import tqdm

from dlrt import _C
from dlrt._storage.s3 import open_url

_SUFFIXES = (".tar", ".bin", ".npy")


def _is_shard(name: str) -> bool:
    return name.endswith(_SUFFIXES) and not name.startswith(".")


def _require_some(count: int, place: object) -> None:
    if count == 0:
        raise ValueError(
            f"{place} has no .tar, .bin or .npy file directly in it. Name their folder."
        )


def index_folder(folder: Path) -> int:
    """Returns the number of shards."""
    writer, files = _C.IndexWriter(), sorted(e for e in folder.iterdir() if _is_shard(e.name))
    _require_some(len(files), folder)
    for file in tqdm(files, unit=" shards", disable=None, leave=False):
        writer.add(file.name, file)
    writer.write(partial := folder / f".{_C.DATASET_INDEX}.tmp")
    partial.replace(folder / _C.DATASET_INDEX)
    return len(files)


def index_prefix(url: str, out: str) -> int:
    """It downloads the shards one at a time."""
    target, name = open_url(out)
    if not name or _is_shard(name.rpartition("/")[2]):
        raise ValueError(f"{out} is no name for an index. Give one like s3://bucket/laion.index.")
    bucket, key = open_url(url)
    prefix, writer = key and f"{key}/", _C.IndexWriter()
    keys = [e.key for e in bucket.objects(prefix, is_deep=False) if _is_shard(e.key[len(prefix) :])]
    _require_some(len(keys), url)
    with tempfile.TemporaryDirectory(prefix="dlrt-index-") as scratch:
        file = Path(scratch, "file")
        for each in tqdm(keys, unit=" shards", disable=None, leave=False):
            bucket.download({each: file})
            writer.add(each[len(prefix) :], file)
            file.unlink()
        writer.write(file)
        target.upload({name: str(file)})
    return len(keys)
