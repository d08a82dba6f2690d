"""The documents in text, JSONL and Parquet files."""

import bz2
import codecs
import gzip
import io
import json
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_TEXT, _LINES = (".txt", ".text", ".md"), (".jsonl", ".ndjson", ".json")
Progress = Callable[[int], object]
"""Is told how many bytes of the file have been read."""


def kind_of(file: Path) -> str | None:
    suffix = Path(file.stem if file.suffix.lower() in _OPENERS else file.name).suffix.lower()
    return suffix if suffix in (*_TEXT, *_LINES) or file.suffix.lower() == ".parquet" else None


def documents_in(file: Path, column: str, progress: Progress) -> Iterator[str]:
    """A text file is one document, and so is each line of JSONL and each row of Parquet."""
    try:
        with file.open("rb") as raw:
            for document in _read(file, raw, column):
                progress(raw.tell())
                yield document
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Convert it, for example with iconv.") from None
    except (ValueError, EOFError, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise ValueError(f"cannot read {file}: {error}") from None


def _read(file: Path, raw: IO[bytes], column: str) -> Iterator[str]:
    if (kind := kind_of(file)) == ".parquet":
        yield from _rows(raw, column)
        return
    stream = _OPENERS.get(file.suffix.lower(), lambda same: same)(raw)
    is_wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", newline="\n") as text:
        if kind not in _LINES:
            yield text.read()
            return
        for number, line in enumerate(text, 1):
            if line.strip():
                try:
                    record = json.loads(line)
                except ValueError as error:
                    raise ValueError(
                        f"line {number} is not JSON ({error}). Write one object a line."
                    ) from None
                yield _text_of(record, column, f"line {number}")


def _rows(raw: IO[bytes], column: str) -> Iterator[str]:
    try:
        from pyarrow import parquet
    except ImportError:
        raise ValueError("Parquet needs pyarrow. Run: pip install pyarrow") from None
    table = parquet.ParquetFile(raw)
    if column not in table.schema_arrow.names:
        _text_of(dict.fromkeys(table.schema_arrow.names), column, "it")
    rows = (
        row for batch in table.iter_batches(1024, columns=[column]) for row in batch.to_pylist()
    )
    for number, row in enumerate(rows, 1):
        yield _text_of(row, column, f"row {number}")


def _text_of(record: Any, column: str, place: str) -> str:
    if not isinstance(record, dict) or column not in record:
        has = f" It has {', '.join(list(record)[:20])}." if isinstance(record, dict) else ""
        raise ValueError(f"{place} has no {column!r}.{has} Name the text with --column.")
    if not isinstance(text := record[column], str | None):
        raise ValueError(f"{column!r} in {place} is a {type(text).__name__}, and not text.")
    return text or ""
