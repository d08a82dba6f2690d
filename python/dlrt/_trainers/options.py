"""A callback's arguments, checked and sorted by whom they are for."""

import difflib
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dlrt._checks import as_int
from dlrt._load import location
from dlrt._meter import Meter
from dlrt._spot import SpotWatcher

_FOR_WATCHER = tuple(inspect.signature(SpotWatcher).parameters)
_FOR_MANAGER = (
    "every_seconds",
    "continuous_seconds",
    "keep_last",
    "keep_every",
    "keep_best",
    "keep_rule",
    "mirror_timeout",
    "mirror_files",
    "compile_cache",
    "skip_unchanged",
    "staging_bytes",
)


class Options:
    def __init__(
        self,
        mirror: str | os.PathLike[str] | None,
        meter: Meter | bool,
        every_steps: int | None,
        state: Mapping[str, Any] | None,
        others: dict[str, Any],
    ) -> None:
        known = ("mirror", "meter", "every_steps", "state", *_FOR_MANAGER, *_FOR_WATCHER)
        for name in others.keys() - known:
            close = difflib.get_close_matches(name, known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"It takes {', '.join(known)}."
            raise TypeError(f"SpotCallback has no option {name}. {advice}")
        if every_steps is not None and as_int("every_steps", every_steps) < 1:
            raise ValueError(f"every_steps must be at least 1, not {every_steps}")
        if not isinstance(meter, Meter | bool):
            raise TypeError(f"meter must be True, False or a dlrt.Meter, not {meter!r}")
        self.mirror = None if mirror is None else location(mirror)
        self.meter = meter
        self.every_steps = every_steps
        self.state = dict(state or {})
        self.stage = 1
        """A trainer may be run again once it has finished, as with other data."""
        self.for_watcher = {name: others[name] for name in _FOR_WATCHER if name in others}
        self.for_manager = {name: others[name] for name in _FOR_MANAGER if name in others}

    def places(self, directory: Path) -> tuple[Path, str | None]:
        """This stage's directory and mirror."""
        if self.stage == 1:
            return directory, self.mirror
        name = f"stage-{self.stage}"
        return directory / name, self.mirror and f"{self.mirror.rstrip('/')}/{name}"

    def refuse_without_manager(self, strategy: str) -> None:
        if self.mirror or self.state or self.for_manager or isinstance(self.meter, Meter):
            raise ValueError(
                f"dlrt cannot save the state of {strategy}, so SpotCallback uses the trainer's own "
                "checkpoints, and takes no mirror, meter, state or option of CheckpointManager. "
                "Leave those out and train in a directory that outlives the instance, or do "
                "without it."
            )


def local_directory(name: str, directory: str | os.PathLike[str]) -> Path:
    text = os.fspath(directory)
    if "://" in text or text.startswith("s3:/"):
        raise ValueError(
            f"{name} is a URL, {text}. Make it a local directory, and pass the URL as "
            "SpotCallback(mirror=...)."
        )
    return Path(text).expanduser().absolute()
