"""Which of a run's checkpoints is the best."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

from dlrt import _C
from dlrt._storage.s3 import download_object


def best_checkpoints(run: str) -> list[dict[str, Any]]:
    """The best by the run's `keep_best`, or else by each metric whose name tells the direction."""
    listing = _C.list_checkpoints(run, None)
    whole = [each for each in listing["checkpoints"] if _folders(each, run, listing["mirror"])]
    if not any(each["metrics"] for each in whole):
        return []
    rule = _keep_best(_folders(whole[-1], run, listing["mirror"])[0])
    names = sorted({name for each in whole for name in each["metrics"]})
    modes = rule or {name: mode for name in names if (mode := _mode_for(name))}
    found = []
    for metric, mode in modes.items():
        scored = [each for each in whole if not math.isnan(each["metrics"].get(metric, math.nan))]
        if not scored:
            continue
        # As in a restore: of equals, the earliest step, and the last save of it.
        scored.sort(key=lambda each: -each["step"])
        pick = min if mode == "min" else max
        best = pick(reversed(scored), key=lambda each: each["metrics"][metric])
        value = best["metrics"][metric]
        found.append(
            {
                "metric": metric,
                "mode": mode,
                "value": value if math.isfinite(value) else None,
                "step": best["step"],
                "path": _folders(best, run, listing["mirror"])[0],
            }
        )
    return found


def _folders(checkpoint: dict[str, Any], run: str, mirror: str | None) -> list[str]:
    """Where a checkpoint is whole. A listing marks the other places, as in "here (part)"."""
    roots = {"here": run, "s3": run, "mirror": mirror}
    return [
        f"{root.rstrip('/')}/{checkpoint['name']}"
        for place in checkpoint["places"]
        if (root := roots.get(place))
    ]


def _keep_best(checkpoint: str) -> dict[str, str]:
    """The metric and the mode of the `keep_best` that the run had last, if it has had one."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(checkpoint, "manifest.json")
        if checkpoint.startswith("s3://"):
            file = Path(scratch, file.name)
            download_object(f"{checkpoint}/{file.name}", file)
        pins = json.loads(file.read_bytes())["checkpoint"].get("run", {}).get("pins", [])
    rules = [pin for pin in pins if "metric" in pin]
    # A checkpoint's name ends in its job's number, and the number of the save in that job.
    rules.sort(key=lambda pin: [int(part) for part in pin["until"].split(".")[1:]])
    return {pin["metric"]: pin["mode"] for pin in rules[-1:]}


def _mode_for(metric: str) -> str | None:
    try:
        return "max" if _C.maximises(metric) else "min"
    except ValueError:
        return None
