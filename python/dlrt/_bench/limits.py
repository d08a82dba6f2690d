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
    """Works on `size` random bytes in huge pages that are already faulted in.

    Each thing is done in more than one way, and the fastest is the limit.
    """

    def __init__(self, size: int) -> None:
        self.size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self.source, self.target = self._allocate(), self._allocate()
        for memory in (self.source, self.target):
            torch.frombuffer(memory, dtype=torch.int64).random_()

    def _allocate(self) -> mmap.mmap:
        memory = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def measure_copy(self, samples: Samples) -> None:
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

    def measure_disk(self, directory: Path, samples: Samples) -> None:
        for count in (2, 4):
            path = directory / f"raw-{count}"
            samples.add(f"limit: {count} threads", write=self._write(path, count))
            make_cold(directory)
            samples.add(f"limit: {count} threads", read=self._read(path, count, self.target))
            # What a restore in a new process cannot avoid: the first touch of its memory.
            samples.add(
                f"limit: {count} threads", read_new=self._read(path, count, self._allocate())
            )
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

    def _read(self, path: Path, threads: int, into: mmap.mmap) -> float:
        def read() -> None:
            file = os.open(path, os.O_RDONLY | os.O_DIRECT)
            view = memoryview(into)
            self._spread(lambda at: os.preadv(file, [view[at : at + _BLOCK]], at), _BLOCK, threads)
            os.close(file)

        return seconds(read)
