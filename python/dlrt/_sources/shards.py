import os
from collections.abc import Callable, Iterable
from typing import Any

from dlrt import _C
from dlrt._sources import Source, stream_options
from dlrt._sources.patterns import PathLike, expand, locations


class Shards(Source):
    """A dataset of any samples in WebDataset tar files, which your function decodes.

    A sample is the files that follow one another and whose names agree up to the first dot.

    Args:
        pattern: As for `ImageShards`: local files, or `s3://` URLs.
        decode: Makes a sample from a dict of its files' bytes by their extensions, such as "txt" or
            "seg.png". The dict also has the name as "__key__" and the shard as "__url__". It runs
            in the loader's worker processes. By default, a sample is that dict.
        cache_dir: Where to keep downloads from S3. A host's ranks and sources may share it.
            The default is on the instance store, or else in the user's cache.
        cache_bytes: The most that `cache_dir` holds. The default is half of the disk's free space.
        index: The `s3://` URL that was given to `dlrt index --out`, if it is not beside the shards.

    Attributes:
        paths: The tar files or URLs that were found.
        decode: The function that was given.
    """

    _native: _C.Shards

    def __init__(
        self,
        pattern: PathLike | Iterable[PathLike],
        decode: Callable[[dict[str, Any]], Any] | None = None,
        *,
        cache_dir: PathLike | None = None,
        cache_bytes: int | None = None,
        index: str | None = None,
    ) -> None:
        if not (decode is None or callable(decode)):
            raise TypeError(f"decode must be a function of a dict of bytes, not {decode!r}")
        self.paths, self.decode = expand(pattern, ("*.tar",)), decode
        self._stream = stream_options(cache_dir, cache_bytes, index)
        self._native = self._open()

    def __getitem__(self, index: int) -> Any:
        index = self._checked(index)
        sample: dict[str, Any] = {"__url__": os.fsdecode(self._native.shard_of(index))}
        for name, content in self._native.members(index):
            folder, slash, file = os.fsdecode(name).rpartition("/")
            stem, _, extension = file.partition(".")
            sample |= {"__key__": folder + slash + stem, extension.lower(): content}
        return sample if self.decode is None else self.decode(sample)

    def _reads_natively(self) -> bool:
        return False

    def _open(self) -> _C.Shards:
        native = _C.Shards(self.paths, _C.StreamOptions(*self._stream))
        self.paths = locations(native.locations())
        return native
