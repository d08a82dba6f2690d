"""Sends a meter's curves to Weights & Biases, as one run that every job continues."""

import contextlib
import importlib
import inspect
import os
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dlrt import _C

_Values = dict[str, float]
_History = Callable[[Callable[[int, _Values], None]], None]

_SET_BY_METER = ("resume", "resume_from", "fork_from", "reinit")
_FINISH_SECONDS = 60.0  # By default wandb waits for ever, which would hold up a restart.


class WandbWriter:
    """The C++ `CurveWriter` for W&B, whose steps are the run's.

    W&B accepts each step once, and only in order. So the newest step is held back until its
    evaluation can no longer follow, and a job begins by sending what W&B lacks of the log.
    """

    name = "W&B"

    def __init__(self, options: object, default_name: str) -> None:
        options = {} if options is True else options
        if not isinstance(options, Mapping):
            raise TypeError(
                "wandb must be True, False or a dict of arguments for wandb.init, such as "
                f'{{"project": "mine"}}, not {options!r}. The meter starts its own W&B run.'
            )
        self._wandb = _import_wandb()
        _check_options(options, self._wandb.init)
        self._options = {**_defaults(self._wandb, default_name), **options}
        self._run: Any = None
        self._held_step = 0
        """The lowest step that W&B still accepts."""
        self._held: _Values = {}
        self._reports_drops = False

    def begin(self, log_id: str, step: int, history: _History) -> None:
        options = {"id": os.environ.get("WANDB_RUN_ID") or log_id, **self._options}
        with _keeping_random_state():
            self._start(options, resume="allow")
            if self._held_step > step + 1:
                self._rewind(options, step, history)
        self._reports_drops = False
        history(self.add)
        self._reports_drops = self._held_step <= step + 1

    def add(self, step: int, values: _Values) -> None:
        if self._run is None:  # Ctrl-C has interrupted its start.
            return
        if step > self._held_step:
            self._send()
            self._held_step = step
        if step == self._held_step:
            self._held.update(values)
        elif self._reports_drops:
            self._reports_drops = False
            warnings.warn(
                f"W&B is past step {step} and cannot add to it, so {', '.join(values)} of that "
                "step was not sent. The meter's log has it, and dlrt report shows it.",
                stacklevel=2,
            )

    def end(self, ending: _C.Ending) -> None:
        if self._run is None:
            return
        # The next job may have an evaluation to finish at this step, and sends the two together.
        if ending != _C.Ending.Preempted:
            self._send()
        with _keeping_random_state():
            self._run.finish(exit_code=0 if ending == _C.Ending.Finished else 1)

    def _start(self, options: Mapping[str, Any], **how: str) -> None:
        earlier, self._run = self._run, None
        if earlier is not None:
            earlier.finish()
        # A new run, so that one which the script or a trainer has started is left alone.
        self._run = self._wandb.init(**options, **how, reinit="create_new")
        self._held_step, self._held = self._run.step, {}

    def _rewind(self, options: Mapping[str, Any], step: int, history: _History) -> None:
        """Removes the steps that this job takes again, and opens `step` for its evaluation."""
        earlier = [0]
        history(lambda each, _: earlier.append(each) if each < step else None)
        last_sent = self._held_step - 1
        try:
            self._start(options, resume_from=f"{options['id']}?_step={earlier[-1]}")
            self._held_step = earlier[-1] + 1
        except self._wandb.Error as error:
            self._start(options, resume="allow")
            warnings.warn(
                f"W&B would not rewind the run to step {step} ({error}). Up to step {last_sent} "
                "it keeps the values of the earlier attempt, and the curves go on from there. For "
                'a new W&B run with only the current values, pass another wandb={"id": ...}.',
                stacklevel=2,
            )

    def _send(self) -> None:
        if self._held:
            self._run.log(self._held, step=self._held_step, commit=True)
            self._held = {}


def _import_wandb() -> Any:
    with _keeping_random_state(), contextlib.suppress(ModuleNotFoundError):
        wandb = importlib.import_module("wandb")
        # Without the package, a leftover folder named wandb imports as an empty one.
        if hasattr(wandb, "init"):
            return wandb
    raise ModuleNotFoundError(
        "Meter(wandb=...) needs the wandb package. Install it with: pip install wandb", name="wandb"
    )


def _check_options(options: Mapping[str, Any], init: Callable[..., object]) -> None:
    """The run starts only at the first step, which is late to learn of a typing error."""
    for name in options:
        if name in _SET_BY_METER:
            raise ValueError(
                f'the meter resumes its W&B run itself. Remove "{name}" from the wandb options.'
            )
    try:
        inspect.signature(init).bind(**options)
    except TypeError as error:
        raise TypeError(f"the wandb options must be arguments of wandb.init: {error}") from None


def _defaults(wandb: Any, name: str) -> dict[str, Any]:
    """What the user has not set in wandb's environment variables."""
    defaults: dict[str, Any] = {}
    if "WANDB_NAME" not in os.environ:
        defaults["name"] = name
    if "WANDB_FINISH_TIMEOUT" not in os.environ and "finish_timeout" in wandb.Settings.model_fields:
        defaults["settings"] = {"finish_timeout": _FINISH_SECONDS}
    return defaults


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    """wandb's retries draw from Python's generator, which training may use too."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
