"""`dlrt aws jobs`."""

import argparse
import functools
import json
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from _dlrt_tools.aws.account import Account
from _dlrt_tools.aws.history import AttemptRecord
from _dlrt_tools.aws.prices import on_demand_price
from _dlrt_tools.aws.stack import Stack, add_stack
from _dlrt_tools.table import table

SUMMARY = "list a stack's jobs, with their hours and their estimated cost, and its workers"


def add_arguments(command: argparse.ArgumentParser) -> None:
    add_stack(command)
    command.add_argument("--json", action="store_true", help="print JSON")
    command.set_defaults(work=_list)


def _list(account: Account, args: argparse.Namespace) -> int:
    stack = Stack(account, args.stack)
    jobs = describe_jobs(stack)
    workers = [_describe_worker(stack, each) for each in stack.workers()] if stack.id else []
    if args.json:
        print(json.dumps({"jobs": jobs, "workers": workers, "trouble": stack.trouble()}, indent=2))
        return 0
    heading = "JOB", "PROGRAM", "STATUS", "ATTEMPTS", "STEP", "HOURS", "COST", "ON DEMAND"
    keys = "id", "program", "status", "attempts", "step"
    rows = [(*(each[key] for key in keys), *_figures([each])) for each in jobs]
    print(table(heading, *rows, ("all", *[""] * 4, *_figures(jobs))) if jobs else "No jobs yet.")
    if workers:
        rows = [tuple(each.values()) for each in workers]
        print(f"\n{table(('WORKER', 'TYPE', 'MARKET', 'STATE'), *rows)}")
    print(f"\nCheckpoints: {stack.url('runs/JOB')}\nOther files: {stack.url('jobs/JOB/files')}")
    for job in jobs:
        if (first := (job["mirror"] or job["id"]).rpartition("/")[2]) != job["id"]:
            print(f"{job['id']} continues {first}, and keeps both under that id.")
    if trouble := stack.trouble():
        print(trouble)
    return 0


def describe_jobs(stack: Stack) -> list[dict[str, Any]]:
    records = stack.records
    with ThreadPoolExecutor(8) as pool:
        ids = records.folders()
        found = list(pool.map(lambda job: (records.description(job), records.history(job)), ids))
    look_up = functools.cache(lambda kind: on_demand_price(stack.account, stack.region, kind))

    def full_price(attempt: AttemptRecord) -> float | None:
        return look_up(attempt.instance_type) if attempt.instance_type else None

    def paid_price(attempt: AttemptRecord) -> float | None:
        return attempt.spot_price if attempt.is_spot else full_price(attempt)

    return [
        {
            "id": job,
            "program": description.get("program", ""),
            "status": history.status(time.time()),
            "attempts": len(history.attempts),
            "step": max((each.step for each in history.attempts), default=0),
            "hours": history.hours,
            "cost": _cost(history.attempts, paid_price),
            "on_demand_cost": _cost(history.attempts, full_price),
            "mirror": description.get("mirror"),
        }
        for job, (description, history) in zip(ids, found, strict=True)
    ]


def _cost(
    attempts: list[AttemptRecord], price: Callable[[AttemptRecord], float | None]
) -> float | None:
    return _sum(None if (rate := price(each)) is None else rate * each.hours for each in attempts)


def _sum(numbers: Iterable[float | None]) -> float | None:
    """Unknown if any part is."""
    parts = list(numbers)
    return None if None in parts else sum(filter(None, parts), 0.0)


def _figures(jobs: list[dict[str, Any]]) -> list[str]:
    costs = (_sum(each[key] for each in jobs) for key in ("cost", "on_demand_cost"))
    hours = sum(each["hours"] for each in jobs)
    return [f"{hours:.2f}", *("unknown" if cost is None else f"${cost:.2f}" for cost in costs)]


def _describe_worker(stack: Stack, instance: Any) -> dict[str, str]:
    status = json.loads(stack.bucket.get(f"workers/{instance['InstanceId']}/status") or "{}")
    is_ending = instance["LifecycleState"].startswith("Terminat")
    return {
        "instance": instance["InstanceId"],
        "type": instance.get("InstanceType", ""),
        "market": "spot" if instance["Group"] == stack.name else "on demand",
        "state": "ending" if is_ending else status.get("state", "booting"),
    }
