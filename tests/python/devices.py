"""One set of controls for a CUDA GPU and for the fake device."""

import contextlib
import ctypes
import types
import warnings

import torch


class Cuda:
    def __init__(self):
        self.device = torch.device("cuda", 0)
        self.count = torch.cuda.device_count()
        # torch hands out 32 streams in turn, so dlrt's are among these.
        self._pool = [torch.cuda.Stream() for _ in range(32)]

    def delay_compute(self, milliseconds):
        torch.cuda._sleep(int(milliseconds * 1.5e6))

    def delay_copies(self, milliseconds):
        for stream in self._pool:
            with torch.cuda.stream(stream):
                self.delay_compute(milliseconds)

    @contextlib.contextmanager
    def copies_held(self):
        """The block must end while the copies that it began are still waiting."""
        self.delay_copies(3000)
        yield
        assert not any(stream.query() for stream in self._pool)

    @contextlib.contextmanager
    def no_waits(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def peak_growth(self, work):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def reset(self):
        torch.cuda.synchronize()


class Fake:
    def __init__(self, library):
        self._library = ctypes.CDLL(library)
        self.device = torch.device("fake", 0)
        self.count = 2
        module = types.SimpleNamespace(
            is_available=lambda: True,
            is_initialized=lambda: True,
            current_device=lambda: 0,
            device_count=lambda: self.count,
            get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
            manual_seed_all=lambda seed: self._library.fake_seed(ctypes.c_uint64(seed)),
            _is_in_bad_fork=lambda: False,
        )
        torch.utils.rename_privateuse1_backend("fake")
        torch._register_device_module("fake", module)
        self.delay_compute = self._library.fake_delay_compute
        self.delay_copies = self._library.fake_delay_copies
        self.reset = self._library.fake_reset

    @contextlib.contextmanager
    def copies_held(self):
        self._library.fake_hold_copies(True)
        yield
        assert self._library.fake_pending_copies() > 0
        self._library.fake_hold_copies(False)

    @contextlib.contextmanager
    def no_waits(self):
        before = self._library.fake_host_waits()
        yield
        if self._library.fake_host_waits() != before:
            raise RuntimeError("called a synchronizing operation")

    def peak_growth(self, work):
        self._library.fake_take_peak_bytes(0)
        before = self._library.fake_take_peak_bytes(0)
        work()
        return self._library.fake_take_peak_bytes(0) - before
