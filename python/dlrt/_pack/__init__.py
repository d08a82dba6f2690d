"""`dlrt pack` and `dlrt index`, which prepare data for training and for streaming."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from _dlrt_tools.arguments import Commands, Refusal, at_least
from dlrt import _C
from dlrt._pack.images import pack_images
from dlrt._pack.index import index_folder, index_prefix
from dlrt._pack.tokens import pack_tokens
from dlrt._sources.images import ImageShards
from dlrt._storage.s3 import open_url


def add_commands(commands: Commands) -> None:
    pack = commands.add_parser(
        "pack",
        help="turn images into a few large tar files, or text into token files",
        description="Writes the images of SOURCE, which has one folder for each class, into OUT as "
        "WebDataset shards for dlrt.data.ImageShards. With --tokenizer, it writes the documents of "
        "SOURCE as files for dlrt.data.Tokens. SOURCE is left as it is.",
    )
    pack.add_argument("source", type=Path, metavar="SOURCE")
    pack.add_argument("out", metavar="OUT", help="a new or empty folder, or s3:// prefix")
    pack.add_argument("--shard-mib", type=at_least(1), default=1024, help="default: 1024")
    pack.add_argument("--skip", action="store_true", help="leave out TIFF, PPM and PGM files")
    pack.add_argument(
        "--tokenizer", metavar="NAME", help="a Hugging Face tokenizer's name or folder"
    )
    pack.add_argument("--column", default="text", help="where JSONL and Parquet have their text")
    pack.set_defaults(main=_pack)
    summary = "index a folder of tar shards or token files, so that they can be streamed from S3"
    index = commands.add_parser("index", help=summary, description=summary)
    index.add_argument("folder", metavar="FOLDER", help="a local folder, or an s3:// prefix")
    index.add_argument(
        "--out", metavar="URL", help="an s3:// object to write, for shards in a read-only bucket"
    )
    index.set_defaults(main=_index)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        text = str(error).replace('on_error="skip"', "--skip")
        raise Refusal(text.replace("allow_empty=True", "--tokenizer to pack text")) from None


def _index(args: argparse.Namespace) -> int:
    is_remote, out = (
        "://" in args.folder,
        args.out or f"{args.folder.rstrip('/')}/{_C.DATASET_INDEX}",
    )
    if args.out and not is_remote:
        raise Refusal("--out is for shards on S3. A local folder gets its index beside them.")
    with _refusing():
        count = index_prefix(args.folder, out) if is_remote else index_folder(Path(args.folder))
    print(f"Indexed {count} file(s) in {out}." + f" Pass index={out!r}." * bool(args.out))
    return 0


def _pack(args: argparse.Namespace) -> int:
    source, size = args.source.resolve(), args.shard_mib << 20
    if not (source.is_dir() or (source.is_file() and args.tokenizer)):
        raise Refusal(
            f"{args.source} is not a directory."
            + " To pack text, pass --tokenizer." * source.exists()
        )
    out = args.out if "://" in args.out else str(Path(args.out).resolve())
    with _refusing(), _uploading(out) if "://" in out else _moving(source, Path(out)) as scratch:
        if args.tokenizer:
            what, end = pack_tokens(source, scratch, size, args.tokenizer, args.column)
            call = f"Tokens({out!r}, length, end_token={end})"
        else:
            what, call = (
                pack_images(source, scratch, size, args.skip),
                f"ImageShards({out!r}, transform)",
            )
        index_folder(scratch)
    if not args.tokenizer and "://" not in out:
        ImageShards(out)  # That makes the indexes for reading them here.
    print(f"Packed {what}. Read them with dlrt.data.{call}.")
    return 0


@contextlib.contextmanager
def _moving(source: Path, out: Path) -> Iterator[Path]:
    """Shards get their place once all are whole, so that a pattern never finds only some."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} is not an empty folder. Choose a new or empty one.")
    if out.is_relative_to(source):
        raise ValueError(
            f"{out} is inside {source}, so it would be mistaken for a class. Put it somewhere else."
        )
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".packing-", dir=out) as scratch:
        yield Path(scratch)
        for file in list(Path(scratch).iterdir()):
            file.rename(out / file.name)


@contextlib.contextmanager
def _uploading(url: str) -> Iterator[Path]:
    """The index goes first, so that a shard which is yet to come counts as missing."""
    bucket, key = open_url(url)
    prefix = key and f"{key}/"
    if next(bucket.objects(prefix), None):
        raise FileExistsError(f"{url} is not empty. Choose a new prefix.")
    with tempfile.TemporaryDirectory(prefix="dlrt-packing-") as scratch:
        yield Path(scratch)
        files = {prefix + file.name: str(file) for file in Path(scratch).iterdir()}
        bucket.upload({(index := prefix + _C.DATASET_INDEX): files.pop(index)})
        bucket.upload(files)
