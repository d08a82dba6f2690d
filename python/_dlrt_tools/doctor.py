"""`dlrt doctor`: gathers facts, has them judged, and prints the findings."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from _dlrt_tools import frameworks, host
from _dlrt_tools.arguments import Commands, Refusal, at_least, seconds
from _dlrt_tools.findings import show


def add_command(commands: Commands) -> None:
    summary = "check this host for problems that break or slow training; changes nothing"
    command = commands.add_parser("doctor", help=summary, description=summary)
    command.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="checkpoint or data directories to check (default: .)",
    )
    command.add_argument(
        "--json", action="store_true", help="print the host's details and the findings as JSON"
    )
    command.add_argument("--pid", type=at_least(1), help="also check this running process")
    command.add_argument(
        "--peers",
        action="store_true",
        help="check the network between nodes; run this under a launcher such as torchrun",
    )
    command.add_argument(
        "--timeout",
        type=seconds,
        default=60,
        help="seconds to wait for the other ranks with --peers (default: 60)",
    )
    command.set_defaults(main=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    if args.peers:
        if args.paths or args.pid:
            raise Refusal(
                "--peers cannot be combined with PATH or --pid. To check those, run dlrt doctor "
                "on each node."
            )
        try:
            from dlrt._peers import check_peers
        except ImportError as error:
            raise Refusal(f"{error}\nRun dlrt doctor on this node alone first.") from None
        return check_peers(args.timeout, args.json)
    paths = [path.expanduser().resolve() for path in args.paths or [Path()]]
    facts = host.ask("gather", paths=paths, pid=args.pid) | frameworks.probe_apart()
    return show(_overview(facts), facts, host.ask("judge", facts=facts), args.json)


def _overview(facts: dict[str, Any]) -> list[str]:
    torch = facts["torch"]
    names = Counter(gpu["name"] for gpu in torch.get("gpus", []))
    gpus = ", ".join(f"{count} x {name}" for name, count in names.items())
    machine = [
        facts.get("instance_type"),
        facts["distribution"],
        "in a container" * facts["container"],
    ]
    hardware = [
        f"{facts['cores']} core(s) on {facts['vcpus']} vCPU(s)",
        f"{facts.get('memory_bytes', 0) / 2**30:.0f} GiB",
        gpus or (f"{facts['gpu']['count']} unusable GPU(s)" if facts["gpu"]["count"] else "no GPU"),
        (driver := facts["gpu"].get("driver")) and f"driver {driver}",
        facts["efa"]["count"] and f"{facts['efa']['count']} EFA device(s)",
    ]
    software = [f"Python {facts['python']['version']} in {facts['python']['prefix']}"]
    software += [
        f"{name} {facts[name]['version']}"
        for name in ("torch", "dlrt", "tensorflow")
        if "version" in facts.get(name, {})
    ]
    return [", ".join(filter(None, parts)) for parts in (machine, hardware, software)]
