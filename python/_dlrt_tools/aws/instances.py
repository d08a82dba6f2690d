"""`dlrt aws instances`."""

import argparse
import math
from typing import Any

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import Account, every
from _dlrt_tools.aws.prices import spot_prices
from _dlrt_tools.table import table

SUMMARY = "list the instance types whose GPUs are large enough, the cheapest first"


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--gpu-memory",
        type=float,
        default=0,
        metavar="GB",
        help="the minimum memory of each GPU, in GB",
    )
    command.set_defaults(work=_list)


def _list(account: Account, args: argparse.Namespace) -> int:
    ec2 = account.client("ec2")
    types = [
        each for each in every(ec2, "describe_instance_types", "InstanceTypes") if gpu_of(each)
    ]
    fitting = [each for each in types if _gigabytes(each) >= args.gpu_memory]
    if not fitting:
        raise Refusal(
            f"no GPU in {ec2.meta.region_name} has {args.gpu_memory:g} GB; the largest has "
            f"{max(map(_gigabytes, types), default=0)}. Try another --region, or shard the model."
        )
    prices = _lowest_prices(ec2, [each["InstanceType"] for each in fitting])
    rows = []
    for each in fitting:
        name, gpu = each["InstanceType"], gpu_of(each)
        price, zone = prices.get(name, (math.inf, ""))
        count = gpu["Count"] or 1  # A share of one GPU counts as 0.
        cells = (
            name,
            f"{gpu['Count']} x {gpu['Name']}" if gpu["Count"] else f"part of one {gpu['Name']}",
            _gigabytes(each),
            f"{each['VCpuInfo']['DefaultVCpus'] / count:g}",
            each.get("InstanceStorageInfo", {}).get("TotalSizeInGB", "none"),
            "yes" if each["NetworkInfo"].get("EfaSupported") else "no",
            f"{price:.3f}" if zone else "not offered",
            zone,
        )
        rows.append((price, cells))
    heading = "TYPE", "GPUS", "GB A GPU", "VCPUS A GPU", "LOCAL GB", "EFA", "SPOT $/HOUR", "IN"
    rows.sort(key=lambda row: (row[0], row[1][0]))
    print(table(heading, *(cells for _, cells in rows)))
    return 0


def gpu_of(kind: Any) -> Any:
    return next(
        (gpu for gpu in kind.get("GpuInfo", {}).get("Gpus", []) if gpu["Manufacturer"] == "NVIDIA"),
        None,
    )


def _gigabytes(kind: Any) -> int:
    """As the GPU is sold. AWS gives a T4's 16 GB as 16,384 MiB, and an A10G's 24 GB as 22,888."""
    mib: int = gpu_of(kind)["MemoryInfo"]["SizeInMiB"]
    return mib // 1024 if mib % 1024 == 0 else round(mib * 2**20 / 1e9)


def _lowest_prices(ec2: Any, names: list[str]) -> dict[str, tuple[float, str]]:
    lowest: dict[str, tuple[float, str]] = {}
    for (name, zone), price in spot_prices(ec2, names).items():
        lowest[name] = min(lowest.get(name, (math.inf, "")), (price, zone))
    return lowest
