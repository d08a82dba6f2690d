"""`dlrt aws ami`."""

import argparse
import re
from typing import Any

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import Account, every, filters
from _dlrt_tools.table import table

SUMMARY = "list the newest Deep Learning AMIs, or other images by name"
_RED_HAT = "309956199498"
_DLAMI = re.compile(r"PyTorch (\d+)\.(\d+)[.\d]* \((.+)\)")
_MOST_BY_NAME = 10


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--distribution",
        help="the Linux distribution, such as ubuntu-24.04, amazon-linux-2023, rhel-8 or rhel-9",
    )
    command.add_argument(
        "--torch", metavar="X.Y", help="the torch version (default: every version from 2.11 on)"
    )
    command.add_argument("--arch", choices=("x86_64", "arm64"), default="x86_64")
    command.add_argument(
        "--name",
        metavar="PATTERN",
        help="list images whose name matches this pattern, such as 'dlrt-*', instead of DLAMIs",
    )
    command.add_argument(
        "--owner",
        default="self",
        help="the owner of the images that --name lists (default: this account)",
    )
    command.set_defaults(work=_list)


def _list(account: Account, args: argparse.Namespace) -> int:
    ec2 = account.client("ec2")
    rhel = re.fullmatch(r"rhel-?(\d+)", (args.distribution or "").lower())
    if (args.name and args.distribution) or ((args.name or rhel) and args.torch):
        raise Refusal(
            "--name cannot be combined with --torch or --distribution. --torch cannot be combined "
            "with a RHEL distribution, because RHEL images do not include torch."
        )
    if args.name:
        images = _newest_first(ec2, args.owner, args.name, args.arch)[:_MOST_BY_NAME]
    elif rhel:
        images = _newest_first(ec2, _RED_HAT, f"RHEL-{rhel[1]}.*_HVM-*", args.arch)[:_MOST_BY_NAME]
    else:
        images = newest_dlamis(ec2, args.arch, args.distribution, args.torch)
    if not images:
        raise Refusal(
            f"no matching image was found in {ec2.meta.region_name}. Use fewer filters, or try "
            "another --region."
        )
    rows = ((each["ImageId"], each["CreationDate"][:10], each["Name"]) for each in images)
    print(table(("IMAGE", "MADE", "NAME"), *rows))
    return 0


def _newest_first(ec2: Any, owner: str, name: str, arch: str) -> list[Any]:
    wanted = filters({"name": name, "architecture": arch, "state": "available"})
    images = every(ec2, "describe_images", "Images", Owners=[owner], Filters=wanted)
    return sorted(images, key=lambda image: image["CreationDate"], reverse=True)


def newest_dlamis(
    ec2: Any, arch: str, distribution: str | None = None, torch: str | None = None
) -> list[Any]:
    """One for each torch and distribution; the newest torch first."""
    newest: dict[tuple[int, int, str], Any] = {}
    for image in _newest_first(ec2, "amazon", "Deep Learning*GPU PyTorch*", arch):
        if not (parts := _DLAMI.search(image["Name"])):
            continue
        version, system = (int(parts[1]), int(parts[2])), _plain(parts[3])
        has_torch = torch.split(".")[:2] == [parts[1], parts[2]] if torch else version >= (2, 11)
        if has_torch and system.startswith(_plain(distribution or "")):
            newest.setdefault((*version, system), image)
    return [newest[key] for key in sorted(newest, reverse=True)]


def image_for(ec2: Any, chosen: str | None, kind: Any) -> Any:
    arch = "arm64" if "arm64" in kind["ProcessorInfo"]["SupportedArchitectures"] else "x86_64"
    images = (
        every(ec2, "describe_images", "Images", ImageIds=[chosen])
        if chosen
        else newest_dlamis(ec2, arch, "ubuntu")
    )
    if not images:
        raise Refusal(
            f"{chosen or 'an Ubuntu DLAMI'} is not in {ec2.meta.region_name}. Pass an --image "
            "from: dlrt aws ami"
        )
    return images[0]


def root_gigabytes(image: Any) -> int:
    mappings = image["BlockDeviceMappings"]
    roots = (each for each in mappings if each["DeviceName"] == image["RootDeviceName"])
    return sum(each["Ebs"]["VolumeSize"] for each in roots)


def _plain(distribution: str) -> str:
    return re.sub(r"[ _-]", "", distribution.lower()).replace("al2023", "amazonlinux2023")
