"""`dlrt aws up`."""

import argparse
import gzip
import hashlib
import importlib.metadata
import re
import sys
import tarfile
from pathlib import Path
from typing import Any

from _dlrt_tools.arguments import Refusal, at_least
from _dlrt_tools.aws.account import Account, every, filters, ignoring
from _dlrt_tools.aws.consent import add_yes, confirm
from _dlrt_tools.aws.images import image_for, root_gigabytes
from _dlrt_tools.aws.instances import gpu_of
from _dlrt_tools.aws.prices import on_demand_price, spot_prices
from _dlrt_tools.aws.stack import Stack, add_stack

SUMMARY = "create or update a job queue whose spot workers come and go with its jobs"
_DEFAULT_TYPES = ["g6.xlarge", "g6.2xlarge", "g6.4xlarge"]
_TYPE_PARAMETERS = ["InstanceType", *(f"InstanceType{number}" for number in range(2, 7))]
_DEFAULTS = {"MaxWorkers": "2", "Tries": "3", "OnDemandAfter": "0", "Email": "", "DiskGB": "200"}
_MOST_WORKERS = 32
_REGIONS_VOLUME_RATE = 5000
"""MiB/s, for all volumes that are being initialized at once. A launch beyond it fails."""


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = "For a stack that exists, an option that is left out keeps its value."
    add = command.add_argument
    add_stack(command)
    add(
        "--type",
        type=_words,
        metavar="TYPE,…",
        help=f"up to six instance types with the same GPUs (default: {','.join(_DEFAULT_TYPES)})",
    )
    add(
        "--max-workers",
        type=at_least(1),
        metavar="N",
        help="how many jobs run at once (default: 2)",
    )
    add(
        "--tries",
        type=at_least(1),
        metavar="N",
        help="failures in a row that end a job (default: 3)",
    )
    add(
        "--on-demand-after",
        type=at_least(0),
        metavar="MINUTES",
        help="use on-demand instances after this long without spot capacity (default: 0, never)",
    )
    add("--email", metavar="ADDRESS", help="where to send an alarm when a job waits or fails")
    add("--image", metavar="AMI", help="the image to boot (default: the newest Ubuntu DLAMI)")
    add("--disk-gb", type=at_least(1), metavar="GB", help="the root volume's size (default: 200)")
    add(
        "--subnets",
        type=_words,
        metavar="ID,…",
        help="subnets with a route to the internet (default: those of the default VPC)",
    )
    add_yes(command)
    command.set_defaults(work=_up)


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[\w.-]+", text)))


def _up(account: Account, args: argparse.Namespace) -> int:
    stack, ec2 = Stack(account, args.stack), account.client("ec2")
    if stack.status and not re.fullmatch("(CREATE|UPDATE|UPDATE_ROLLBACK)_COMPLETE", stack.status):
        raise Refusal(
            f"the stack {stack.name} is {stack.status}. Wait, or run: {stack.command('down')}"
        )
    old = stack.parameters
    names = args.type or [old[key] for key in _TYPE_PARAMETERS if old.get(key)] or _DEFAULT_TYPES
    kinds = _alike_types(ec2, names)
    image = image_for(ec2, args.image or old.get("ImageId"), kinds[0])
    if image.get("Platform") == "windows":
        raise Refusal(f"{image['ImageId']} is not of Linux. Pass an --image from: dlrt aws ami")
    subnets = _subnets(ec2, args.subnets or _words(old.get("Subnets", "")), names)
    source = Path(
        str(importlib.metadata.distribution("dlrt").locate_file("dlrt/share/source.tar.gz"))
    )
    digest = hashlib.sha256(gzip.decompress(source.read_bytes())).hexdigest()[:16]
    parameters = _parameters(args, old, kinds, image, subnets) | {
        "ExistingBucket": old.get("ExistingBucket", "") if stack.id else stack.bucket.bucket,
        "Source": digest,
    }
    has_bucket = stack.has_bucket()
    confirm(args, *_plan(stack, parameters, kinds, image, subnets, has_bucket))

    if not has_bucket:
        _create_bucket(stack)
    stack.bucket.put(f"sources/{digest}.tar.gz", source.read_bytes())
    with tarfile.open(source) as archive:
        template = archive.extractfile("deploy/queue.yaml")
        assert template is not None
        _deploy(stack, template.read().decode(), parameters)
    stack.forget_failures()
    if parameters["Email"] not in ("", old.get("Email")):
        print(f"To get alarms, confirm the e-mail that AWS has sent to {parameters['Email']}.")
    print(f"The stack is ready. Next: {stack.command('submit')} --code . -- python train.py")
    return 0


def _alike_types(ec2: Any, names: list[str]) -> list[Any]:
    if len(names) > len(_TYPE_PARAMETERS):
        raise Refusal(f"--type takes at most {len(_TYPE_PARAMETERS)} instance types.")
    found = ec2.describe_instance_types(InstanceTypes=names)["InstanceTypes"]
    kinds = sorted(found, key=lambda kind: names.index(kind["InstanceType"]))
    if len(set(map(_hardware, kinds))) > 1:
        listed = "; ".join(f"{kind['InstanceType']} has {_hardware(kind)}" for kind in kinds)
        raise Refusal(
            f"a run resumes to the same bits only on the same hardware, but {listed}. Make a "
            "--stack for each kind."
        )
    return kinds


def _hardware(kind: Any) -> str:
    arch = "Arm" if "arm64" in kind["ProcessorInfo"]["SupportedArchitectures"] else "x86"
    if gpu := gpu_of(kind):
        gigabytes = gpu["MemoryInfo"]["SizeInMiB"] / 1024
        return f"{gpu['Count'] or 'part of 1'} x {gpu['Name']} ({gigabytes:.0f} GiB) on {arch}"
    # Without a GPU, the processor does the arithmetic, and each family has its own.
    return f"no GPU, and the {kind['InstanceType'].partition('.')[0]} family's processor"


def _subnets(ec2: Any, given: list[str], types: list[str]) -> list[Any]:
    """Those in a zone that offers one of the types."""
    which = {"SubnetIds": given} if given else {"Filters": filters({"default-for-az": "true"})}
    subnets = every(ec2, "describe_subnets", "Subnets", **which)
    if len({each["VpcId"] for each in subnets}) != 1:
        raise Refusal(
            "the --subnets must all be in one VPC."
            if given
            else f"{ec2.meta.region_name} has no default VPC. Pass --subnets."
        )
    offerings = every(
        ec2,
        "describe_instance_type_offerings",
        "InstanceTypeOfferings",
        LocationType="availability-zone",
        Filters=[{"Name": "instance-type", "Values": types}],
    )
    zones = {each["Location"] for each in offerings}
    if not (usable := [each for each in subnets if each["AvailabilityZone"] in zones]):
        raise Refusal(f"no zone of these subnets offers {', '.join(types)}. Try another --region.")
    return sorted(usable, key=lambda each: each["SubnetId"])


def _parameters(
    args: argparse.Namespace, old: dict[str, str], kinds: list[Any], image: Any, subnets: list[Any]
) -> dict[str, str]:
    given = [args.max_workers, args.tries, args.on_demand_after, args.email, args.disk_gb]
    chosen = {
        key: old.get(key, default) if value is None else str(value)
        for (key, default), value in zip(_DEFAULTS.items(), given, strict=True)
    }
    if int(chosen["MaxWorkers"]) > _MOST_WORKERS or int(chosen["Tries"]) > 1000:
        raise Refusal(f"the limits are --max-workers {_MOST_WORKERS} and --tries 1000.")
    if chosen["Email"] and not re.fullmatch(r"[^@\s]+@[^@\s]+\.[^@\s]+", chosen["Email"]):
        raise Refusal(f"--email takes one address, which {chosen['Email']!r} is not.")
    if int(chosen["DiskGB"]) < (least := root_gigabytes(image)):
        raise Refusal(f"the root volume is too small. Pass --disk-gb {least} or more.")
    names = [kind["InstanceType"] for kind in kinds] + [""] * len(_TYPE_PARAMETERS)
    cores = {kind["VCpuInfo"]["DefaultCores"] for kind in kinds}
    gpus = (gpu_of(kinds[0]) or {}).get("Count") or 1
    rate = _REGIONS_VOLUME_RATE // (2 * int(chosen["MaxWorkers"]))
    return (
        chosen
        | dict(zip(_TYPE_PARAMETERS, names, strict=False))
        | {
            "ImageId": image["ImageId"],
            "RootDevice": image["RootDeviceName"],
            "VolumeRate": str(min(max(rate, 100), 300)),
            "VpcId": subnets[0]["VpcId"],
            "Subnets": ",".join(each["SubnetId"] for each in subnets),
            "Threads": str(max(min(cores) // gpus, 1) if len(cores) > 1 else 0),
        }
    )


def _plan(
    stack: Stack,
    chosen: dict[str, str],
    kinds: list[Any],
    image: Any,
    subnets: list[Any],
    has_bucket: bool,
) -> list[str]:
    names = [kind["InstanceType"] for kind in kinds]
    zones = sorted({each["AvailabilityZone"] for each in subnets})
    spot = spot_prices(stack.account.client("ec2"), names)

    def prices(name: str) -> str:
        known = [spot[name, zone] for zone in zones if (name, zone) in spot]
        full = on_demand_price(stack.account, stack.region, name)
        parts = [f"spot ${min(known):.3f} to ${max(known):.3f}"] if known else []
        parts += [f"on demand ${full:.3f}"] if full else []
        return f"  {name}: {' and '.join(parts) + ' an hour' if parts else 'no price was found'}"

    after = int(chosen["OnDemandAfter"])
    plan = [
        f"{'Update' if stack.id else 'Create'} the stack {stack.name} in {stack.region}, in the "
        f"account {stack.owner}:",
        f"Workers: up to {chosen['MaxWorkers']} at once, each with {_hardware(kinds[0])}",
        *map(prices, names),
        f"Zones: {', '.join(zones)}",
        f"On demand: {f'after {after} minutes without spot capacity' if after else 'never'}",
        f"Image: {image['ImageId']}, {image.get('Name')}",
        f"Disk: {chosen['DiskGB']} GB a worker, and a charge at each launch to load it quickly",
        f"Bucket: {stack.url('')}{'' if has_bucket else ' (new)'}, which is never deleted",
        f"Alarms: {chosen['Email'] or 'in CloudWatch only; --email sends them to you'}",
        "With no job, only the bucket's contents and three alarms are billed.",
    ]
    keys = ("ImageId", "InstanceType", "Threads")
    if stack.id and any(stack.parameters.get(key) != chosen[key] for key in keys):
        plan.append("A job that resumes on the changed image or types may end on other bits.")
    return plan


def _create_bucket(stack: Stack) -> None:
    s3, name = stack.bucket.s3, stack.bucket.bucket
    place = {"CreateBucketConfiguration": {"LocationConstraint": stack.region}}
    s3.create_bucket(Bucket=name, **({} if stack.region == "us-east-1" else place))
    abort = {"AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1}}
    rules = [{"Status": "Enabled", "Filter": {"Prefix": ""}, **abort}]
    s3.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration={"Rules": rules})


def _deploy(stack: Stack, template: str, parameters: dict[str, str]) -> None:
    request = {
        "StackName": stack.name,
        "TemplateBody": template,
        "Parameters": [{"ParameterKey": k, "ParameterValue": v} for k, v in parameters.items()],
        "Capabilities": ["CAPABILITY_IAM"],
    }
    print("Waiting for CloudFormation, which takes a few minutes.", file=sys.stderr)
    if stack.id is None:
        made = stack.cloudformation.create_stack(**request, OnFailure="DELETE")
        stack.wait("stack_create_complete", made["StackId"])
        return
    with ignoring("ValidationError", saying="No updates"):
        stack.cloudformation.update_stack(**request)
        stack.wait("stack_update_complete", stack.id)
