"""The files meant by paths, folders, globs, and braces such as {000..127} and {a,b}."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
_MOST_URLS = 500_000


def expand(given: PathLike | Iterable[PathLike], in_folder: tuple[str, ...]) -> list[Path | str]:
    """A folder stands for its files that match `in_folder`. C++ matches a URL's glob."""
    found: list[Path | str] = []
    for item in [given] if isinstance(given, str | os.PathLike) else given:
        if (text := os.fspath(item)).startswith("s3:/"):  # A Path keeps only one slash.
            urls = _without_braces(re.sub("^s3:/+", "s3://", text))
            found += itertools.islice(urls, _MOST_URLS)
            if next(urls, None):
                raise ValueError(f"{text} names more than {_MOST_URLS:,} objects. Check its range.")
            continue
        if "://" in text or text.startswith("pipe:"):
            raise ValueError(
                f"{text} is not a local path or an s3:// URL. Copy the files here, or mount them."
            )
        path = Path(text).expanduser().absolute()
        # As much of it as exists is no pattern, whatever brackets it has.
        base = next(place for place in (path, *path.parents) if place.exists())
        for pattern in _without_braces(str(path.relative_to(base))):
            found += _matches(base, pattern, in_folder)
    return found


def locations(native: list[bytes]) -> list[Any]:
    """A URL is text, and a local file is a `Path`."""
    return [text if "://" in (text := os.fsdecode(each)) else Path(text) for each in native]


def _matches(base: Path, pattern: str, in_folder: tuple[str, ...]) -> list[Path]:
    if (base / pattern).is_file():
        return [base / pattern]
    patterns = [pattern]
    if (base / pattern).is_dir():
        base, patterns = base / pattern, list(in_folder)
    # Unlike Path.glob, this leaves out hidden files, such as indexes.
    names = sorted(name for each in patterns for name in glob.glob(each, root_dir=base))  # noqa: PTH207
    if not names:
        raise FileNotFoundError(f"no file in {base} matches {' or '.join(patterns)}")
    return [base / name for name in names]


def _without_braces(pattern: str) -> Iterator[str]:
    match = re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", pattern)
    if match is None:
        yield pattern
        return
    first, last, listed = match.groups()
    choices: Iterable[str]
    if listed:
        choices = listed.split(",")
    else:
        step = 1 if int(first) <= int(last) else -1
        choices = (f"{n:0{len(first)}}" for n in range(int(first), int(last) + step, step))
    for choice in choices:
        yield from _without_braces(pattern[: match.start()] + choice + pattern[match.end() :])
