"""What the host can do at best: a bare copy, a bare write and a bare read."""

import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from dlrt._bench.measure import Samples, make_cold, seconds

_BLOCK = 8 << 20


class Limits:
    """Works on `size` random bytes in huge pages that are already faulted in."""

    def __init__(self, size: int) -> None:
        self.size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self.source, self.target = (self._allocate() for _ in range(2))

    def _allocate(self) -> mmap.mmap:
        memory = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(memory, dtype=torch.int64).random_()
        return memory

    def measure(self, directory: Path, samples: Samples) -> None:
        """Several ways of each, of which the fastest is the limit."""
        source, target = (
            torch.frombuffer(m, dtype=torch.uint8) for m in (self.source, self.target)
        )
        threads = torch.get_num_threads()
        share = -(-self.size // threads)

        def move(begin: int) -> None:
            count = min(share, self.size - begin)
            ctypes.memmove(target.data_ptr() + begin, source.data_ptr() + begin, count)

        samples.add("limit: memcpy", copy=seconds(lambda: self._spread(move, share, threads)))
        samples.add("limit: Tensor.copy_", copy=seconds(lambda: target.copy_(source)))
        for count in (2, 4):
            path = directory / f"raw-{count}"
            samples.add(f"limit: {count} threads", write=self._write(path, count))
            make_cold(directory)
            samples.add(f"limit: {count} threads", read=self._read(path, count))
            path.unlink()
            make_cold(directory)

    def _spread(self, work: Callable[[int], object], stride: int, threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(0, self.size, stride)))

    def _write(self, path: Path, threads: int) -> float:
        def write() -> None:
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
            os.posix_fallocate(file, 0, self.size)
            view = memoryview(self.source)
            self._spread(lambda at: os.pwrite(file, view[at : at + _BLOCK], at), _BLOCK, threads)
            os.fsync(file)
            os.close(file)

        return seconds(write)

    def _read(self, path: Path, threads: int) -> float:
        def read() -> None:
            file = os.open(path, os.O_RDONLY | os.O_DIRECT)
            view = memoryview(self.target)
            self._spread(lambda at: os.preadv(file, [view[at : at + _BLOCK]], at), _BLOCK, threads)
            os.close(file)

        return seconds(read)
