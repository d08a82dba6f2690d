"""`dlrt ls`, `dlrt verify`, `dlrt pin` and `dlrt diff`."""

import collections
import time
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from _dlrt_tools.table import table
from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._load import load_encoded, location


@dataclass(frozen=True)
class Result:
    facts: dict[str, Any]
    text: str
    code: int = 0


def size(count: int) -> str:
    return tqdm.format_sizeof(count, "B") if count >= 1000 else f"{count}B"


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _shown(text: str) -> str:
    """Names come from files, and must not steer a terminal."""
    return text if text.isprintable() else repr(text)


def _notes(checkpoint: dict[str, Any]) -> str:
    notes = {
        "pinned": checkpoint["pinned"],
        "rolled back": checkpoint["abandoned"],
        "NaN": not checkpoint["finite"],
        "no resume point": not checkpoint["resume_point"],
    }
    return ", ".join(note for note, holds in notes.items() if holds)


def _ls_runs(place: str) -> Result:
    runs = _C.list_runs(location(place))
    if not runs:
        raise CheckpointError(f"{place} holds no checkpoint and no run. Check the path.")
    rows = [
        (
            _shown(each["path"]),
            _shown(each["status"] or "-"),
            "-" if each["step"] is None else str(each["step"]),
            str(each["checkpoints"]),
            size(each["bytes"]),
            _age(time.time() - each["time"]),
        )
        for each in runs
    ]
    return Result(
        {"runs": runs}, table(("RUN", "STATUS", "STEP", "CHECKPOINTS", "SIZE", "AGE"), *rows)
    )


def ls(place: str, mirror: str | None) -> Result:
    facts = _C.list_checkpoints(location(place), None if mirror is None else location(mirror))
    if not facts["checkpoints"] and facts["status"] is None:
        return _ls_runs(place)
    rows = [("STEP", "NAME", "SIZE", "SHARED", "AGE", "WHERE", "METRICS", "NOTES")]
    rows += [
        (
            str(each["step"]),
            each["name"],
            size(each["bytes"]),
            size(each["shared_bytes"]) if each["shared_bytes"] else "-",
            _age(time.time() - each["time"]),
            ", ".join(each["places"]),
            " ".join(f"{_shown(name)}={value:g}" for name, value in each["metrics"].items()),
            _notes(each),
        )
        for each in facts["checkpoints"]
    ]
    lines = [table(*rows)]
    lines += [
        f"{key}: {_shown(facts[key])}" for key in ("status", "mirror", "run_id") if facts[key]
    ]
    return Result(facts, "\n".join(lines))


def verify(place: str) -> Result:
    found: list[dict[str, Any]] = []
    with tqdm(unit=" checkpoints", leave=False, disable=None) as bar:

        def note(each: dict[str, Any]) -> None:
            found.append(each)
            bar.update()

        _C.verify_checkpoints(location(place), note)
    notes = {"good": "", "partial": ": this disk has only a part of it. Verify the mirror."}
    lines = [
        f"{each['name']}  {each['verdict']}"
        + notes.get(each["verdict"], f": {_shown(each['problem'] or '')}")
        for each in found
    ]
    counts = collections.Counter(each["verdict"] for each in found)
    lines.append(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + ".")
    is_sound = counts["good"] > 0 and counts["damaged"] == 0
    return Result({"ok": is_sound, "checkpoints": found}, "\n".join(lines), 0 if is_sound else 1)


def pin(place: str, step: int | None, mirror: str | None, pins: bool) -> Result:
    changed = _C.set_pinned(location(place), step, mirror and location(mirror), pins)
    word = "Pinned" if pins else "Unpinned"
    lines = [f"{word} {each['name']} in {_shown(each['place'])}." for each in changed]
    return Result({"pinned": pins, "checkpoints": changed}, "\n".join(lines))


def diff(a: str, b: str, only: list[str] | None) -> Result:
    sides = load_encoded(a, only=only), load_encoded(b, only=only)
    names = [side.pop("name") for side in sides]
    if only:
        for side in sides:
            del side["step"]
    found = [line.removeprefix("state/") for line in _C.differences(*sides)]
    verdict = f"{len(found)} difference(s)" if found else "identical, bit for bit"
    lines = [*map(_shown, found), f"{names[0]} against {names[1]}: {verdict}."]
    facts = {"a": names[0], "b": names[1], "identical": not found, "differences": found}
    return Result(facts, "\n".join(lines), 1 if found else 0)
