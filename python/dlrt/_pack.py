"""`dlrt pack`: a folder of classes, as WebDataset shards."""

import io
import json
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

from dlrt._sources.images import CLASSES_FILE, ImageFolder, ImageShards


def pack(folder: Path, out: Path, shard_bytes: int, skip: bool) -> None:
    """Samples keep the folder's order and bytes, so the shards give the very same batches."""
    out = out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} is not an empty folder. Choose a new or empty one.")
    if out.is_relative_to(folder):
        raise ValueError(
            f"{out} is inside {folder}, so it would be mistaken for a class. Put it somewhere else."
        )
    images = ImageFolder(folder, on_error="skip" if skip else "raise")
    out.mkdir(parents=True, exist_ok=True)
    # Shards get their place only when all are whole, so that a pattern never finds some of them.
    with tempfile.TemporaryDirectory(prefix=".packing-", dir=out) as scratch:
        samples = tqdm(images.samples, unit=" images", disable=None)
        _write_shards(samples, Path(scratch), shard_bytes)
        (Path(scratch) / CLASSES_FILE).write_text(json.dumps(images.classes, indent=0))
        for file in list(Path(scratch).iterdir()):
            file.rename(out / file.name)
    shards = ImageShards(out)  # Indexes them.
    print(
        f"Packed {len(shards)} images of {len(images.classes)} classes into {len(shards.paths)} "
        f"shard(s). Read them with dlrt.data.ImageShards({str(out)!r}, transform)."
    )


def _write_shards(samples: Iterable[tuple[str, int]], folder: Path, shard_bytes: int) -> None:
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


def _extension(image: bytes) -> str:
    starts = {b"\x89PNG": "png", b"RIFF": "webp", b"BM": "bmp"}
    return next((name for start, name in starts.items() if image.startswith(start)), "jpg")


def _add(shard: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    shard.addfile(member, io.BytesIO(data))
