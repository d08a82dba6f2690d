"""A folder of classes, as WebDataset shards."""

import io
import json
import tarfile
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

from dlrt._sources.images import CLASSES_FILE, ImageFolder


def pack_images(folder: Path, into: Path, shard_bytes: int, skip: bool) -> str:
    """Samples keep the folder's order and bytes, so the shards give the very same batches."""
    images = ImageFolder(folder, on_error="skip" if skip else "raise")
    shards = _write_shards(tqdm(images.samples, unit=" images", disable=None), into, shard_bytes)
    (into / CLASSES_FILE).write_text(json.dumps(images.classes, indent=0))
    return f"{len(images)} images of {len(images.classes)} classes into {shards} shard(s)"


def _write_shards(samples: Iterable[tuple[str, int]], folder: Path, shard_bytes: int) -> int:
    remaining = enumerate(samples)
    sample, shards = next(remaining, None), 0
    while sample is not None:
        with tarfile.open(folder / f"shard-{shards:06}.tar", "w") as shard:
            while sample is not None and shard.offset < shard_bytes:
                number, (path, label) = sample
                data = Path(path).read_bytes()
                _add(shard, f"{number:09}.{_extension(data)}", data)
                _add(shard, f"{number:09}.cls", str(label).encode())
                sample = next(remaining, None)
        shards += 1
    return shards


def _extension(image: bytes) -> str:
    starts = {b"\x89PNG": "png", b"RIFF": "webp", b"BM": "bmp"}
    return next((name for start, name in starts.items() if image.startswith(start)), "jpg")


def _add(shard: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    shard.addfile(member, io.BytesIO(data))
