import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from dlrt import _C
from dlrt._checks import real, whole
from dlrt._lifetime import close_with
from dlrt._parallel import settle_buckets
from dlrt._spot import SpotWatcher
from dlrt._state import adapt, ambient_generators, models_in, unmarked
from dlrt._world import has_peers


@dataclass(frozen=True)
class Best:
    """Keeps the `k` steps with the best recorded `metric`."""

    metric: str
    mode: Literal["min", "max"] = "min"
    k: int = 1

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {self.mode!r}')


class SaveHandle:
    """One save, which may still be on its way to the disk."""

    def __init__(self, native: _C.SaveHandle) -> None:
        self._native = native

    @property
    def path(self) -> Path:
        """The checkpoint's directory, which exists once `wait()` has returned."""
        return self._native.path

    def wait(self) -> None:
        """Waits until the checkpoint is durable."""
        self._native.wait()

    def record(self, /, **metrics: float | torch.Tensor) -> None:
        """Stores numbers beside the checkpoint, for `keep_best` and for the record.

        With several ranks, rank 0's are stored.
        """
        values: dict[str, Any] = metrics
        self._native.record({name: real(name, value) for name, value in values.items()})


class CheckpointManager:
    """Saves a run in the background, and brings it back to the same bits.

    Every rank of the default process group makes one, and makes the same calls to it. For one that
    a rank uses alone, pass `distributed=False`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = 600,
        max_steps: int | None = None,
        keep_last: int | None = 3,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        watcher: SpotWatcher | None = None,
        overlap: Literal["optimizer", "none"] = "optimizer",
        staging_bytes: int | None = None,
        distributed: bool | None = None,
    ) -> None:
        if overlap not in ("optimizer", "none"):
            raise ValueError(f'overlap must be "optimizer" or "none", not {overlap!r}')
        if not isinstance(keep_best, Best | None):
            raise TypeError(f'keep_best must be like dlrt.Best("loss"), not {keep_best!r}')
        if not isinstance(watcher, SpotWatcher | None):
            raise TypeError(f"watcher must be a dlrt.SpotWatcher(), not {watcher!r}")
        best = None
        if keep_best is not None:
            best = _C.Best(keep_best.metric, keep_best.mode == "max", whole("k", keep_best.k))
        path, objects = _local_path(directory), unmarked(state)
        shared = has_peers(distributed, "CheckpointManager", os.fsencode(path.resolve()))
        if shared:
            settle_buckets(models_in(objects).values())
        native = self._native = _C.CheckpointManager(
            path,
            adapt(state),
            whole("every_steps", every_steps),
            real("every_seconds", every_seconds),
            whole("max_steps", max_steps),
            whole("keep_last", keep_last),
            whole("keep_every", keep_every),
            best,
            None if watcher is None else watcher._native,
            overlap == "optimizer",
            whole("staging_bytes", staging_bytes),
            ambient_generators(),
            shared,
        )

        # What to undo on closing, last first. The watcher is held until the last save is durable.
        self._held = contextlib.ExitStack()
        self._held.callback(id, watcher)
        for value in objects.values():
            # A wrapper that skips Optimizer.__init__ takes no hook, and is never copied late.
            if hasattr(value, "_optimizer_step_pre_hooks"):
                hook = torch.compiler.disable(lambda *_: native.fence())  # type: ignore[no-untyped-call]
                self._held.callback(value.register_step_pre_hook(hook).remove)
        self._held.callback(functools.partial(native.close, False))
        close_with(self, self._held.close)

    @property
    def current_step(self) -> int:
        return self._native.current_step()

    @property
    def done(self) -> bool:
        """True from `max_steps` on, after a restore too."""
        return self._native.done()

    def restore(
        self,
        step: int | Literal["best"] | None = None,
        *,
        source: str | os.PathLike[str] | None = None,
        only: Iterable[str] | None = None,
        strict: bool = True,
    ) -> int:
        """Loads the newest good checkpoint and returns its step, or 0 if none was ever saved.

        `source` is another run to start from. Once this run has a checkpoint of its own, that is
        resumed in full, and the other arguments no longer apply.
        """
        if isinstance(step, str) and step != "best":
            raise ValueError(f'step must be a number or "best", not {step!r}. A path is source=.')
        return self._native.restore(
            None if isinstance(step, str) else whole("step", step),
            isinstance(step, str),
            None if source is None else _local_path(source),
            None if only is None else [only] if isinstance(only, str) else list(only),
            strict,
        )

    def step(self) -> None:
        """Counts one step, and saves if one is due. After a notice, saves and raises Preempted."""
        self._native.step()

    def save(self, step: int | None = None) -> SaveHandle:
        """Saves now, in the background. A given step becomes `current_step`."""
        return SaveHandle(self._native.save(whole("step", step)))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[SaveHandle]:
        """Wraps long work: saves so that a resume comes back here, and shields the random state."""
        saved = SaveHandle(self._native.begin_evaluating())
        try:
            yield saved
        except BaseException:
            self._native.end_evaluating(False)
            raise
        self._native.end_evaluating(True)

    def poll(self) -> None:
        """Inside `evaluating()`: after a notice, waits for its save and raises Preempted."""
        self._native.poll()

    def wait(self) -> None:
        """Waits until every save so far is durable."""
        self._native.wait()

    def steps(self) -> list[int]:
        """The committed steps, ascending."""
        return self._native.steps()

    def close(self) -> None:
        """Waits for saves in flight, and ends. Unlike leaving `with`, it starts no new save."""
        with self._held:
            self._native.close(sys.exc_info()[0] is None)

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._held:
            if kind is None:
                self._native.finish()


def _local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is a URL. Checkpoints need a local or mounted directory.")
    return Path(path).expanduser()
