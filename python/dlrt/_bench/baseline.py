"""`dlrt bench` with no subject, and `dlrt bench compare`."""

import contextlib
import functools
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from tqdm import trange

import dlrt
from _dlrt_tools import frameworks, host
from _dlrt_tools.arguments import Refusal
from dlrt._bench.measure import seconds
from dlrt._bench.measures import Bench, Measure, all_measures

_KEY, _VERSION = "dlrt_baseline", 1
_ROUNDS = 7  # What the comparison's test of significance is made for.
_TURNS = 6
_MAX_BYTES = 1 << 20


def take_baseline(directory: Path, total_seconds: float, mib: int, save: Path | None) -> None:
    if save is not None and save.exists():
        raise Refusal(
            f"{save} exists, and dlrt does not overwrite a baseline. Choose another name."
        )
    if save is not None and not save.parent.is_dir():
        raise Refusal(f"{save.parent} is not a directory. Create it first.")
    device = dlrt.init().device
    facts = host.ask("gather", paths=[directory]) | frameworks.probe_here()
    settings = _settings(facts) | {"MiB of data": mib}
    for name, value in settings.items():
        print(f"{name:<32}{value}")

    with (
        tempfile.TemporaryDirectory(prefix="dlrt-bench-", dir=directory) as scratch,
        contextlib.ExitStack() as held,
    ):
        measures = all_measures(Bench(device, Path(scratch), mib, held))
        _take_round(measures, 1e-9, device)  # To warm up.
        each_for = total_seconds / len(measures) / _ROUNDS
        rounds = [
            _take_round(measures, each_for, device)
            for _ in trange(_ROUNDS, leave=False, disable=None)
        ]

    results = {}
    print(f"\n{'':<32}{'median':>10}{'lowest':>10}{'highest':>10}")
    for measure, values in zip(measures, zip(*rounds, strict=True), strict=True):
        results[measure.name] = {"unit": measure.unit, "rounds": values}
        figures = (pick(values) for pick in (statistics.median, min, max))
        print(f"{measure.name:<32}{''.join(f'{each:10.5g}' for each in figures)}  {measure.unit}")
    if save is not None:
        baseline = {_KEY: _VERSION, "settings": settings, "measures": results, "facts": facts}
        save.write_text(json.dumps(baseline, indent=1) + "\n")
        print(
            f"\nSaved. After a change, take another baseline and run: dlrt bench compare {save} "
            "OTHER"
        )


def _take_round(measures: list[Measure], each_for: float, device: torch.device) -> list[float]:
    """The rate of each measure's fastest call.

    Other tenants of a host only ever slow a call, and do so for seconds at a time. So the measures
    take several short turns, and the best is what the host itself can do.
    """

    def call(measure: Measure) -> None:
        measure.work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    times: list[list[float]] = [[] for _ in measures]
    for turn in range(1, _TURNS + 1):
        for measure, own in zip(measures, times, strict=True):
            spent = sum(own)
            while spent < each_for * turn / _TURNS:
                own.append(seconds(functools.partial(call, measure)))
                spent += own[-1]
    return [measure.amount / min(own) for measure, own in zip(measures, times, strict=True)]


def _settings(facts: dict[str, Any]) -> dict[str, Any]:
    """What may bear on speed, each once, and nothing that drifts by itself."""
    built, (place,) = facts["torch"], facts["storage"]
    settings = {
        "instance type": facts.get("instance_type"),
        "CPU": facts["cpu"],
        "vCPUs": facts["vcpus"],
        "threads": torch.get_num_threads(),
        "governor": " ".join(facts["governors"]),
        "GiB of memory": round(facts.get("memory_bytes", 0) / 2**30),
        "GPUs": ", ".join(gpu["name"] for gpu in built["gpus"]),
        "driver": facts["gpu"].get("driver"),
        "disk": f"{place['kind']} ({place['type']})",
        "system": facts["distribution"],
        "kernel": facts["kernel"],
        "Python": facts["python"]["version"],
        "torch": built["version"],
        "dlrt": dlrt.__version__,
        **facts["variables"],
    }
    settings.pop("OMP_NUM_THREADS", None)  # It shows as the threads.
    return {name: value for name, value in settings.items() if value not in (None, "")}


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES)
    try:
        baseline = json.loads(text)
        version = baseline[_KEY]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Refusal(
            f"{path} is not a baseline file. Take one with: dlrt bench --save FILE"
        ) from None
    if version != _VERSION:
        raise Refusal(f"{path} is a baseline of version {version}. Upgrade dlrt to read it.")
    return baseline


def compare(first: Path, second: Path) -> None:
    baselines = {"first": _read(first), "second": _read(second)}
    try:
        found = host.ask("compare", **baselines)
    except Refusal as error:
        raise Refusal(f"{first} or {second} is damaged ({error}). Take it again.") from None
    print(f"{'':<32}{'A':>10}{'B':>10}{'B / A':>9}")
    for each in found["measures"]:
        verdict = ("FASTER" if each["ratio"] > 1 else "SLOWER") if each["moved"] else ""
        figures = f"{each['first']:10.5g}{each['second']:10.5g}{each['ratio']:8.2f}x"
        print(f"{each['name']:<32}{figures}  {each['unit']:<10}{verdict}".rstrip())
    for name in sorted(
        baselines["first"]["measures"].keys() ^ baselines["second"]["measures"].keys()
    ):
        print(f"{name:<32}is in only one of them")

    moved = sum(each["moved"] for each in found["measures"])
    changes = [
        f"{each['name']} went from {_shown(each['first'])} to {_shown(each['second'])}"
        for each in found["settings"]
    ]
    print(
        f"\n{moved} measure(s) changed by more than the noise."
        if moved
        else "\nNothing changed by more than the noise."
    )
    if not changes:
        print("No setting differs." + " Look for another program that was running." * bool(moved))
    elif len(changes) == 1:
        print(f"One setting differs{', and is the likely cause' * bool(moved)}: {changes[0]}.")
    else:
        print(
            f"Warning: {len(changes)} settings differ, so none can be named as a cause. Change "
            "one at a time.",
            *changes,
            sep="\n  ",
        )


def _shown(value: object) -> object:
    return "unset" if value is None else value
