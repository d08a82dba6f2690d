import contextlib
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from dlrt import _C, _compilation
from dlrt._accelerate import unwrapped
from dlrt._checks import as_float, as_int
from dlrt._compile_cache import CompileCache
from dlrt._errors import Preempted
from dlrt._graphs import calling_before_replays
from dlrt._importing import open_source
from dlrt._lifetime import close_with
from dlrt._load import location, name_list
from dlrt._meter import Meter
from dlrt._parallel import settle_buckets
from dlrt._retention import Best, KeepRule, native_rule
from dlrt._spot import SpotWatcher
from dlrt._state import adapt, ambient_generators, models_in, unmarked
from dlrt._state.model import call_before_loading
from dlrt._tuning.memory import explain
from dlrt._world import has_peers


class SaveHandle:
    """One save, which may still be on its way to the disk."""

    def __init__(self, native: _C.SaveHandle) -> None:
        self._native = native

    @property
    def path(self) -> Path:
        """The checkpoint's directory, which exists once `wait()` has returned."""
        return self._native.path

    def wait(self) -> None:
        """Waits until the checkpoint is durable on this disk. It does not wait for a mirror."""
        self._native.wait()

    def record(self, /, **metrics: float | torch.Tensor) -> None:
        """Stores numbers with the checkpoint, for `keep_best` and `dlrt ls`.

        Args:
            **metrics: Numbers by name, such as `loss=0.25`. With several ranks, rank 0's count.
        """
        values: dict[str, Any] = metrics
        self._native.record({name: as_float(name, value) for name, value in values.items()})


class CheckpointManager:
    """Saves a training run in the background, and resumes it bit for bit.

    Every rank of the default process group makes one, and makes the same calls to it. Use it in a
    `with` block, or call `close()`.

    Args:
        directory: The run's local directory. An `s3://bucket/prefix` is taken as the `mirror` of a
            local directory that dlrt chooses.
        state: Everything that training changes, by name: models, optimizers, schedulers, a
            `dlrt.DataLoader`, dicts, and any object with `state_dict()` and `load_state_dict()`.
        every_steps: `step()` saves at each multiple of this.
        every_seconds: `step()` also saves once this long has passed since the last save.
            None turns off all saves by time.
        continuous_seconds: Between those, `step()` saves as often as costs 1% of the time, but at
            most once in this many seconds. The next checkpoint replaces each. None turns that off.
        max_steps: The last step. It is always saved, and `done` is True from then on.
        keep_last: How many of the newest checkpoints to keep. None keeps all.
        keep_every: Also saves each multiple of this step, and keeps it for good.
        keep_best: Also keeps the best checkpoints by a recorded metric.
        keep_rule: A function that says what else to keep. It is given a dict of each saved step's
            recorded metrics, and returns steps. It runs on background threads of rank 0. If it
            raises an error, there is a warning, and nothing is deleted.
        watcher: A `SpotWatcher`. After its notice, the run saves and raises `Preempted`.
        mirror: A directory or an `s3://bucket/prefix` that outlives the instance. Checkpoints are
            copied there in the background, and restored from there. In a job of `dlrt aws submit`,
            the default is a place in the job's own mirror.
        mirror_timeout: For how many seconds `wait()` and `close()` retry a mirror that fails.
        mirror_files: Whether the directory's other files, such as logs, are mirrored and come back
            at a restore. It may also be a list of the files and folders to mirror.
        compile_cache: Whether the mirror carries what `torch.compile` has built to the next job.
            That cache is code, so whoever can write to the mirror can then run code in this job.
        skip_unchanged: Whether tensors that do not change, such as frozen weights, are stored once.
        overlap: With "optimizer", training on a GPU continues while the state is copied to the
            host. With "none", it waits for the copy.
        staging_bytes: The most host memory for the copy of the state. By default, the node's ranks
            share half of its memory.
        distributed: True if every rank creates this manager, or False if only one does. By
            default, the ranks find out.
        meter: A `Meter`, for which the manager counts steps and times saves.
    """

    _resumes_in_place = False
    """As in C++. The trainers' callbacks set it."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = 600,
        continuous_seconds: float | None = 30,
        max_steps: int | None = None,
        keep_last: int | None = 3,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        keep_rule: KeepRule | None = None,
        watcher: SpotWatcher | None = None,
        mirror: str | os.PathLike[str] | None = None,
        mirror_timeout: float = 300,
        mirror_files: bool | Iterable[str] = True,
        compile_cache: bool = True,
        skip_unchanged: bool = True,
        overlap: Literal["optimizer", "none"] = "optimizer",
        staging_bytes: int | None = None,
        distributed: bool | None = None,
        meter: Meter | None = None,
    ) -> None:
        if overlap not in ("optimizer", "none"):
            raise ValueError(f'overlap must be "optimizer" or "none", not {overlap!r}')
        if not isinstance(keep_best, Best | None):
            raise TypeError(f'keep_best must be like dlrt.Best("loss"), not {keep_best!r}')
        if not isinstance(watcher, SpotWatcher | None):
            raise TypeError(f"watcher must be a dlrt.SpotWatcher(), not {watcher!r}")
        if not isinstance(meter, Meter | None):
            raise TypeError(f"meter must be a dlrt.Meter(directory), not {meter!r}")
        state = unwrapped(state) if isinstance(state, Mapping) else state
        path, objects = location(directory), unmarked(state)
        place = None if mirror is None else location(mirror)
        identity = place or (path if "://" in path else Path(path).resolve())
        shared = has_peers(distributed, "CheckpointManager", os.fsencode(identity))
        if shared:
            settle_buckets(models_in(objects).values())
        native = self._native = _C.CheckpointManager(
            path,
            adapt(state),
            as_int("every_steps", every_steps),
            as_float("every_seconds", every_seconds),
            as_int("max_steps", max_steps),
            as_int("keep_last", keep_last),
            as_int("keep_every", keep_every),
            None if keep_best is None else keep_best._native(),
            None if keep_rule is None else native_rule(keep_rule),
            None if watcher is None else watcher._native,
            overlap == "optimizer",
            as_int("staging_bytes", staging_bytes),
            ambient_generators(),
            shared,
            place,
            as_float("mirror_timeout", mirror_timeout),
            bool(skip_unchanged),
            None if meter is None else meter._native,
            as_float("continuous_seconds", continuous_seconds),
            _mirrored_names(mirror_files),
            self._resumes_in_place,
        )

        # What to undo on closing, last first. The watcher is held until the last save is durable.
        self._held = contextlib.ExitStack()
        self._held.callback(id, (watcher, meter))
        _compilation.follow()
        self._compile_cache = None
        if compile_cache and (place := native.mirror()):
            self._compile_cache = CompileCache(place)
            self._held.callback(self._compile_cache.close)
        for value in objects.values():
            # A wrapper that skips Optimizer.__init__ takes no hook, and is never copied late.
            if hasattr(value, "_optimizer_step_pre_hooks"):
                hook = torch.compiler.disable(lambda *_: native.fence())  # type: ignore[no-untyped-call]
                self._held.callback(value.register_step_pre_hook(hook).remove)
                self._held.enter_context(calling_before_replays(value, native.fence))
        for model in models_in(objects).values():
            for handle in call_before_loading(model, native.keep_weights):
                self._held.callback(handle.remove)
        self._held.callback(functools.partial(native.close, False))
        close_with(self, self._held.close)

    @property
    def current_step(self) -> int:
        """The number of steps so far, in this job and the ones that it resumes."""
        return self._native.current_step()

    @property
    def directory(self) -> Path:
        """The run's local directory."""
        return self._native.directory()

    @property
    def run_id(self) -> str | None:
        """The run's id. It is None until a restore has found it or the first step has made it."""
        return self._native.run_id()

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
        again: bool = False,
        rename: Callable[[str], str | None] | None = None,
    ) -> int:
        """Loads the newest checkpoint that is not damaged into the objects of `state`.

        Args:
            step: An earlier step to roll back to, or "best". That happens once: a later job that
                starts with the same call resumes from the newest checkpoint.
            source: What to start from while this run has no checkpoint: another run or checkpoint,
                a `.pt` or `.safetensors` file, a Hugging Face model's folder, or a
                `torch.distributed.checkpoint` folder. Once this run has a checkpoint, that is
                resumed in full, and the other arguments no longer apply.
            only: The names of the entries to load. The default is all of them.
            strict: If False, loads what matches and warns of the rest.
            again: Rolls back to `step` even if an earlier job has.
            rename: For `source`, a function from a saved name to the one to load it under, or to
                None to leave it out. It is given each key of a model, and the name of each saved
                entry that `state` does not have.

        Returns:
            The step that was restored, or 0 if there was nothing to restore.
        """
        if isinstance(step, str) and step != "best":
            raise ValueError(f'step must be a number or "best", not {step!r}. A path is source=.')
        _compilation.follow()
        return self._native.restore(
            None if isinstance(step, str) else as_int("step", step),
            isinstance(step, str),
            None if source is None else location(source),
            name_list(only),
            strict,
            again,
            None if rename is None else _checked(rename),
            open_source,
        )

    def every(self, steps: int, callback: Callable[[SaveHandle], object]) -> None:
        """Has `step()` save at each multiple of `steps`, and then call `callback(saved)`.

        The callback runs as an evaluation does. If it is interrupted, `restore()` calls it again.

        Args:
            steps: The interval. Every job must register the same callbacks in the same order.
            callback: Is given the step's `SaveHandle`, on which it can `record` metrics.
        """
        if not callable(callback):
            raise TypeError(f"every() needs a function that takes the save, not {callback!r}")

        def call(saved: _C.SaveHandle) -> None:
            callback(SaveHandle(saved))

        self._native.every(as_int("steps", steps), call)

    def step(self) -> None:
        """Counts one step, and saves if one is due. After a notice, saves and raises Preempted."""
        try:
            self._native.step()
        except Preempted:
            self._upload_compile_cache()
            raise
        self._upload_compile_cache()

    def _upload_compile_cache(self) -> None:
        if self._compile_cache is not None and self._compile_cache.is_stale:
            self._compile_cache.upload()

    def save(self, step: int | None = None) -> SaveHandle:
        """Saves now, in the background.

        In a loop with no `step()`, it also raises `Preempted` after a notice.

        Args:
            step: The number to save under, which becomes `current_step`.
        """
        saved = SaveHandle(self._native.save(as_int("step", step)))
        self._upload_compile_cache()
        return saved

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[SaveHandle]:
        """A context for an evaluation or other long work between steps.

        It saves first, makes sure that a resume does not skip the work, and puts the random state
        back afterwards.
        """
        saved = SaveHandle(self._native.begin_evaluating())
        try:
            yield saved
        except BaseException as error:
            self._native.end_evaluating(_is_normal_end(error))
            raise
        self._native.end_evaluating(True)

    def poll(self) -> None:
        """Inside `evaluating()`: after a notice, waits for its save and raises Preempted."""
        self._native.poll()

    def wait(self) -> None:
        """Waits until every save so far is durable, and the mirror has all that is kept."""
        self._native.wait()

    def steps(self) -> list[int]:
        """The committed steps, here or in the mirror, ascending."""
        return self._native.steps()

    def close(self) -> None:
        """Saves any unsaved steps, waits, and ends, as leaving `with` does."""
        with self._held:
            self._native.close(_is_normal_end(sys.exc_info()[1]))

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        explain(error)
        # Here, an error of its own is chained to the loop's. `_held` would drop that.
        with self._held:
            self._native.close(_is_normal_end(error))


def _mirrored_names(choice: bool | Iterable[str]) -> list[str] | None:
    if isinstance(choice, bool):
        return None if choice else []
    names = [Path(name) for name in ([choice] if isinstance(choice, str | Path) else choice)]
    for name in names:
        if len(name.parts) != 1 or name.name.startswith("."):
            raise ValueError(
                "mirror_files takes names or patterns of files and folders that are directly in "
                f"the run's directory and are not hidden, which {str(name)!r} is not."
            )
    return [name.name for name in names]


def _checked(rename: Callable[[str], str | None]) -> Callable[[str], str | None]:
    def call(key: str) -> str | None:
        if not isinstance(name := rename(key), str | None):
            raise TypeError(f"rename must return a string or None, and gave {name!r} for {key!r}")
        return name

    if not callable(rename):
        raise TypeError("rename must be a function, as in lambda key: names.get(key, key)")
    return call


def _is_normal_end(error: BaseException | None) -> bool:
    """`sys.exit(0)` is one, unless a signal's handler called it in the middle of a step."""
    if error is None:
        return True
    if not isinstance(error, SystemExit) or error.code not in (0, None):
        return False
    # A handler is given the frame that it interrupted.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in itertools.pairwise(frames):
        for value in frame.f_locals.values():
            if any(each is caller for each in (value if type(value) is tuple else [value])):
                return False
    return True
