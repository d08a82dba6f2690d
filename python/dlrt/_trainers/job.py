"""One job of a trainer's: its manager, its watcher, its meter and the trainer's progress."""

import contextlib
import functools
import numbers
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dlrt._checkpoint import CheckpointManager
from dlrt._checkpointer import save
from dlrt._meter import Meter
from dlrt._spot import SpotWatcher
from dlrt._state import generators
from dlrt._state.adapter import Adapter
from dlrt._trainers.options import Options
from dlrt._world import rank_and_size

PROGRESS = "dlrt.trainer"
"""The entry with the trainer's place in its loop, its logs and its callbacks' states."""

FINAL_MODEL = "final-model"
"""A checkpoint beside the drill's page."""


_finished_here: set[Path] = set()


class _Manager(CheckpointManager):
    _resumes_in_place = True


class _Progress:
    def __init__(self, capture: Callable[[], dict[str, Any]]) -> None:
        self.capture = capture
        self.restored: dict[str, Any] | None = None


class _ProgressAdapter(Adapter):
    has_script_state = False
    is_per_rank = True

    @staticmethod
    def understands(value: Any) -> bool:
        return isinstance(value, _Progress)

    def read(self) -> Any:
        return self.target.capture()

    def write(self, state: Any) -> None:
        self.target.restored = state


class Job(contextlib.ExitStack):
    """Leaving it closes the manager, and undoes whatever else has been pushed on it."""

    def __init__(self, directory: Path, options: Options) -> None:
        super().__init__()
        self.options = options
        self.directory, self._mirror = options.places(directory)
        self._evaluated: list[Any] = [None, {}]
        """The step and the metrics of the last evaluation."""
        self.meter: Meter | None = None
        self._is_shared = options.for_watcher.get("distributed", rank_and_size()[1] > 1)
        self._is_evaluating = False

    def has_checkpoint(self) -> bool:
        found = False
        if rank_and_size()[0] == 0 or not self._is_shared:
            with _Manager(self.directory, {}, mirror=self._mirror, distributed=False) as looking:
                # Several disks may have one between them, which only a restore can tell.
                found = bool(looking.steps()) or any(self.directory.glob("step-*/manifest.json"))
        return bool(self.as_on_rank_0(found))

    def open(
        self, state: Mapping[str, Any], capture: Callable[[], dict[str, Any]], own_files: list[str]
    ) -> None:
        """`capture` gives the trainer's progress. It may be called at any time from now on. Of a
        working directory, which holds much more than the run, only `own_files` are mirrored."""
        options = self.options
        if taken := ", ".join(state.keys() & options.state.keys()):
            raise ValueError(f"SpotCallback saves {taken} by itself. Use another name in state=.")
        self.push(functools.partial(self._show_drill, state["model"]))
        is_working_directory = Path.cwd().is_relative_to(self.directory.resolve())
        defaults = dict(keep_last=2, mirror_files=own_files if is_working_directory else True)
        watching = options.for_watcher | dict(distributed=self._is_shared)
        self.watcher = self.enter_context(SpotWatcher(**watching))
        if options.meter:
            given = options.meter
            self.meter = Meter(self.directory, progress=False) if given is True else given
        self._progress = _Progress(
            lambda: capture() | dict(directory=str(self.directory), evaluated=self._evaluated)
        )
        more: dict[str, Any] = defaults | options.for_manager
        manager = _Manager(
            self.directory,
            {**state, **options.state, PROGRESS: self._progress},
            every_steps=options.every_steps,
            watcher=self.watcher,
            mirror=self._mirror,
            # A save that had to be taken again would find the trainer somewhere else in its loop.
            overlap="none",
            distributed=self._is_shared,
            meter=self.meter,
            **more,
        )
        self.manager = self.enter_context(manager)

    def _show_drill(self, model: Any, error: object, *_: object) -> None:
        """After its last checkpoint, a trainer may load the best weights, or averaged ones."""
        if error is None and (page := os.environ.get("DLRT_DRILL_PAGE")):
            save(dict(model=model), Path(page).with_name(FINAL_MODEL), distributed=self._is_shared)

    def restore(self) -> dict[str, Any] | None:
        """Returns the progress. The random generators are as saved again after `resume`."""
        self.manager.restore()
        self._generators = get_generators()
        progress = self._progress.restored
        if self._is_shared and not self._on_all_ranks(progress is not None):
            progress = self.as_on_rank_0(progress)  # There are more ranks than there were.
        if progress is not None:
            self._evaluated = progress["evaluated"]
        if self.directory in _finished_here:
            _finished_here.remove(self.directory)
            warnings.warn(
                f"this process has already finished the run in {self.directory}, whose weights are "
                "now restored. If this is another run, such as the next fold, give it a directory "
                "and a mirror of its own.",
                stacklevel=1,
            )
        return progress and _moved(progress, progress["directory"], str(self.directory))

    def resume(self) -> None:
        """The trainer has got to the place where the restored checkpoint was saved."""
        set_generators(self._generators)

    def step(self, step: int) -> None:
        if step == self.manager.current_step + 1:
            self.manager.step()
        else:  # The trainer has started from a checkpoint of its own.
            self.manager.save(step)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[dict[str, Any]]:
        """Saves first. The numbers that are put in the dict are recorded with that save."""
        metrics: dict[str, Any] = {}
        with self.manager.evaluating() as saved:
            self._is_evaluating = True
            try:
                yield metrics
            finally:
                self._is_evaluating = False
            if scalars := {
                name: float(value) for name, value in metrics.items() if _is_scalar(value)
            }:
                saved.record(**scalars)
                self._evaluated = [self.manager.current_step, scalars]

    def finish(self, step: int) -> None:
        saved = self.manager.save(step)
        if self._evaluated[0] == step:  # This checkpoint may outlast the evaluation's own.
            saved.record(**self._evaluated[1])
        _finished_here.add(self.directory)
        self.options.stage += 1

    def poll(self) -> None:
        if self._is_evaluating:
            self.manager.poll()

    def as_on_rank_0(self, value: Any) -> Any:
        values = [value]
        if self._is_shared:
            dist.broadcast_object_list(values)
        return values[0]

    def _on_all_ranks(self, holds: bool) -> bool:
        answers = [False] * rank_and_size()[1]
        dist.all_gather_object(answers, holds)
        return all(answers)


def samples_in(batch: Any) -> int | None:
    """The length of its first tensor."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.dim() else None
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if not isinstance(batch, Mapping | list | tuple):
        return None
    return next(filter(None, map(samples_in, parts)), None)


def _is_scalar(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() == 0
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _moved(value: Any, old: str, new: str) -> Any:
    """The same, with the paths in the run's old directory pointing into the new one."""
    if isinstance(value, str):
        return new + value[len(old) :] if f"{value}/".startswith(f"{old}/") else value
    if old != new and type(value) is dict:
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    if old != new and type(value) is list:
        return [_moved(item, old, new) for item in value]
    return value


def get_generators() -> dict[str, Any]:
    """The states of the global ones."""
    is_on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    on_gpu = torch.cuda.get_rng_state() if is_on_gpu else None
    return generators.get_ambient() | dict(cpu=torch.get_rng_state(), gpu=on_gpu)


def set_generators(states: dict[str, Any]) -> None:
    generators.set_ambient(states)
    torch.set_rng_state(states["cpu"])
    if states["gpu"] is not None and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.set_rng_state(states["gpu"])


def make_durable(path: Path) -> None:
    """For a file or a folder that a trainer has written, and has not synced."""
    for each in (*path.rglob("*"), path, path.parent):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
