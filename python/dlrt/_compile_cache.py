"""Carries what `torch.compile` has built through a run's mirror, to the next job's empty disk."""

import hashlib
import os
import platform
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch

from dlrt import _C, _compilation
from dlrt._log import logger
from dlrt._world import rank_and_size

_GRAPHS = "graphs"
"""The member with torch's own portable cache. That leaves out the C++ kernels."""
_CONTENTS = "contents"
"""The member that lists what the archive holds, so that the same is not uploaded again."""
_HEADERS = "precompiled_headers"
_SECONDS_TO_FINISH = 20


class CompileCache:
    """It fetches nothing unless something is compiled."""

    def __init__(self, mirror: str) -> None:
        self._mirror, self._store = mirror, _C.CompileCacheStore(mirror)
        self._name: str | None = None
        self._contents: set[str] = set()
        self._uploader = ThreadPoolExecutor(1, "dlrt-compile-cache")
        self._uploads: list[Future[None]] = []
        self.is_stale = False
        _compilation.listeners.append(self)

    def compilation_starts(self) -> None:
        if torch.compiler.config.force_disable_caches:
            return
        # Each GPU of a node has kernels of its own, which the first node's ranks upload.
        self.is_stale = rank_and_size()[0] == _device_index()
        if self._name is None:
            self._name = _archive_name()
            try:
                self._load(self._name)
            except (OSError, RuntimeError, KeyError, zipfile.BadZipFile, zlib.error) as error:
                self._warn("load", error)

    def _load(self, name: str) -> None:
        with tempfile.TemporaryDirectory(prefix="dlrt-") as folder:
            if (file := self._store.fetch(name, Path(folder))) is None:
                return
            with zipfile.ZipFile(file) as archive:
                for member in archive.namelist():
                    if (path := _path_of(member)) and not path.exists():
                        _write_whole(path, archive.read(member))
                torch.compiler.load_cache_artifacts(archive.read(_GRAPHS))
                self._contents = set(archive.read(_CONTENTS).decode().split())
        if rank_and_size()[0] == 0:
            logger.info("loaded torch.compile's cache, which is code, from %s", self._mirror)

    def upload(self) -> None:
        """In the background. Only a job that has claimed the run may call it."""
        self.is_stale = False
        if (saved := torch.compiler.save_cache_artifacts()) is None:
            return
        graphs, info = saved
        members = list(_kernel_files())
        contents = {*members, *(key for keys in info.artifacts.values() for key in keys)}
        if not contents <= self._contents:
            self._contents = contents
            self._uploads.append(self._uploader.submit(self._put, graphs, members, contents))

    def _put(self, graphs: bytes, members: list[str], contents: set[str]) -> None:
        with tempfile.TemporaryDirectory(prefix="dlrt-") as folder:
            file = Path(folder, str(self._name))
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr(_GRAPHS, graphs)
                archive.writestr(_CONTENTS, "\n".join(sorted(contents)))
                for member in members:
                    archive.write(str(_path_of(member)), member)
            self._store.put(file)

    def close(self) -> None:
        _compilation.listeners.remove(self)
        done, _ = wait(self._uploads, _SECONDS_TO_FINISH)
        self._store.cancel()
        self._uploader.shutdown(cancel_futures=True)
        if self._uploads and self._uploads[-1] in done and (error := self._uploads[-1].exception()):
            self._warn("upload", error)

    def _warn(self, verb: str, error: BaseException) -> None:
        warnings.warn(
            f"cannot {verb} torch.compile's cache in {self._mirror}, which only makes a first step "
            f"slower: {error}",
            stacklevel=1,
        )


def _device_index() -> int:
    is_on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.cuda.current_device() if is_on_gpu else 0


def _archive_name() -> str:
    """Kernels are built for the very processor, so its features count too."""
    features = re.search(r"(?m)^(flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())
    facts = [torch.version.git_version, platform.python_version(), features and features[0]]
    device = "cpu"
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        device = f"{torch.cuda.get_device_name()}-{_device_index()}"
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
    return re.sub(r"[^\w.]+", "-", f"torch-{torch.__version__}-{device}-{digest}.zip")


def _path_of(member: str) -> Path | None:
    """Where inductor keeps a file of the archive, or None for any other member."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if not re.fullmatch(r"\w+/\w[\w.]*", member):
        return None
    return Path(default_cache_dir() if member.startswith(_HEADERS) else cache_dir(), member)


def _kernel_files() -> Iterator[str]:
    """The C++ kernels that this process has loaded, and what inductor would build before it looks
    for them: its tests of the processor, and its header."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    cache, libraries = Path(cache_dir()), Path("/proc/self/maps").read_text(errors="replace")
    names = set(re.findall(r"(?m)/(\w\w/\w+\.main\.so)$", libraries))
    if not (kernels := [cache / name for name in names if (cache / name).exists()]):
        return
    tests = [each for each in cache.glob("??/*.so*") if ".main." not in each.name]
    headers = sorted(Path(default_cache_dir(), _HEADERS).glob("*.gch"), key=os.path.getmtime)
    for path in (*kernels, *tests, *headers[-1:]):
        yield f"{path.parent.name}/{path.name}"


def _write_whole(path: Path, content: bytes) -> None:
    """Other ranks may be reading the cache, or writing the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)
