"""`dlrt aws launch`."""

import argparse
import json
import shlex
from typing import Any

from _dlrt_tools.arguments import Refusal, at_least
from _dlrt_tools.aws.account import Account, filters
from _dlrt_tools.aws.images import image_for, root_gigabytes

SUMMARY = "print an EC2 launch request for training instances; with --yes, send it"


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--type", required=True, help="the instance type, such as g6.xlarge")
    add(
        "--count",
        type=at_least(1),
        default=1,
        help="the number of instances (default: 1); more than one get a placement group and EFA",
    )
    add("--image", metavar="AMI", help="the image to boot (default: the newest Ubuntu DLAMI)")
    add("--on-demand", action="store_true", help="use on-demand instances (default: spot)")
    add("--hibernate", action="store_true", help="enable hibernation, if the type supports it")
    add(
        "--disk-gb",
        type=at_least(1),
        default=200,
        help="the size of the gp3 root volume in GB (default: 200)",
    )
    add("--iops", type=at_least(3000), default=3000, help="the root volume's IOPS (default: 3000)")
    add(
        "--throughput",
        type=at_least(125),
        default=500,
        metavar="MIB_S",
        help="the root volume's throughput in MiB/s (default: 500)",
    )
    add("--subnet", metavar="ID", help="the subnet (default: one in the default VPC)")
    add(
        "--security-group",
        metavar="ID",
        help="the security group (default: the VPC's default group)",
    )
    add("--key", metavar="NAME", help="the EC2 key pair for SSH")
    add("--instance-profile", metavar="NAME", help="the IAM instance profile to attach")
    add(
        "--name", default="dlrt", help="the instances' Name tag and placement group (default: dlrt)"
    )
    add("--yes", action="store_true", help="launch the instances, which costs money")
    command.set_defaults(work=_launch)


def _launch(account: Account, args: argparse.Namespace) -> int:
    ec2 = account.client("ec2")
    (kind,) = ec2.describe_instance_types(InstanceTypes=[args.type])["InstanceTypes"]
    image = image_for(ec2, args.image, kind)
    request = _request(args, kind, image)
    if args.count > 1:
        _check_group(ec2, args.security_group, kind["NetworkInfo"].get("EfaSupported", False))
    print(f"In {ec2.meta.region_name}, from {image.get('Name')}:\n{json.dumps(request, indent=2)}")
    if not args.yes:
        print("Nothing was started. To send this request, add --yes.")
        return 0

    if "Placement" in request:
        groups = ec2.describe_placement_groups(Filters=filters({"group-name": args.name}))
        if not groups["PlacementGroups"]:
            ec2.create_placement_group(GroupName=args.name, Strategy="cluster")
    started = ec2.run_instances(**request)["Instances"]
    for each in started:
        print(f"Started {each['InstanceId']}, at {each.get('PrivateIpAddress')}.")
    region = f"--region {ec2.meta.region_name}"
    print("They are billed until you run:")
    if requests := [
        each["SpotInstanceRequestId"]
        for each in started
        if args.hibernate and "SpotInstanceRequestId" in each
    ]:
        print(
            f"  aws ec2 cancel-spot-instance-requests {region} --spot-instance-request-ids",
            *requests,
        )
    print(
        f"  aws ec2 terminate-instances {region} --instance-ids",
        *(each["InstanceId"] for each in started),
    )
    return 0


def _request(args: argparse.Namespace, kind: Any, image: Any) -> dict[str, Any]:
    request = {
        "ImageId": image["ImageId"],
        "InstanceType": args.type,
        "MinCount": args.count,
        "MaxCount": args.count,
        "MetadataOptions": {
            "HttpEndpoint": "enabled",
            "HttpTokens": "required",
            "HttpPutResponseHopLimit": 2,
        },
        "BlockDeviceMappings": [
            {"DeviceName": image["RootDeviceName"], "Ebs": _volume(args, kind, image)}
        ],
        "NetworkInterfaces": _interfaces(args, kind["NetworkInfo"]),
        "TagSpecifications": [
            {"ResourceType": each, "Tags": [{"Key": "Name", "Value": args.name}]}
            for each in ("instance", "volume")
        ],
    }
    if args.hibernate:
        if not kind.get("HibernationSupported"):
            raise Refusal(
                f"{args.type} cannot hibernate. Leave --hibernate out, and rely on checkpoints."
            )
        request["HibernationOptions"] = {"Configured": True}
    if not args.on_demand:
        life, end = ("persistent", "hibernate") if args.hibernate else ("one-time", "terminate")
        options = {"SpotInstanceType": life, "InstanceInterruptionBehavior": end}
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
    if args.count > 1 and "cluster" in kind["PlacementGroupInfo"]["SupportedStrategies"]:
        request["Placement"] = {"GroupName": args.name}
    if args.key:
        request["KeyName"] = args.key
    if args.instance_profile:
        request["IamInstanceProfile"] = {"Name": args.instance_profile}
    return request


def _volume(args: argparse.Namespace, kind: Any, image: Any) -> dict[str, Any]:
    least = root_gigabytes(image)
    least += (
        -(-kind["MemoryInfo"]["SizeInMiB"] // 1024) * args.hibernate
    )  # The memory is written there.
    if args.disk_gb < least:
        raise Refusal(f"the root volume is too small. Pass --disk-gb {least} or more.")
    if args.iops > 80_000 or args.throughput > 2000:
        raise Refusal("gp3 volumes support at most --iops 80000 and --throughput 2000.")
    if args.iops < 4 * args.throughput:
        raise Refusal(f"gp3 needs 4 IOPS for each MiB/s. Pass --iops {4 * args.throughput}.")
    sizes = {"VolumeSize": args.disk_gb, "Iops": args.iops, "Throughput": args.throughput}
    return {"VolumeType": "gp3", **sizes, "Encrypted": True, "DeleteOnTermination": True}


def _interfaces(args: argparse.Namespace, network: Any) -> list[dict[str, Any]]:
    first: dict[str, Any] = {"DeviceIndex": 0, "DeleteOnTermination": True}
    if args.subnet:
        first["SubnetId"] = args.subnet
    if args.security_group:
        first["Groups"] = [args.security_group]
    if args.count > 1 and not (args.subnet and args.security_group):
        raise Refusal(
            "several nodes need a --subnet and a --security-group. The stack in deploy/queue.yaml "
            "creates a suitable security group."
        )
    if args.count == 1 or not network.get("EfaSupported"):
        return [first]
    # EFA's bandwidth is spread over the cards. Where one card has none, that is the first.
    cards = network.get("MaximumNetworkCards", 1)
    with_efa = min(network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1), cards)
    first_has_efa = with_efa in (1, cards)
    others = range(1, with_efa + (not first_has_efa))
    return [
        first | {"InterfaceType": "efa" if first_has_efa else "interface"},
        *(first | {"NetworkCardIndex": card, "InterfaceType": "efa-only"} for card in others),
    ]


def _check_group(ec2: Any, name: str, has_efa: bool) -> None:
    (group,) = ec2.describe_security_groups(GroupIds=[name])["SecurityGroups"]
    ways = {"ingress": "IpPermissions"} | ({"egress": "IpPermissionsEgress"} if has_efa else {})
    word = shlex.quote(name)
    missing = [
        f"  aws ec2 authorize-security-group-{way} --group-id {word} --protocol all "
        f"--source-group {word}"
        for way, key in ways.items()
        if not any(
            rule["IpProtocol"] == "-1" and pair["GroupId"] == name
            for rule in group.get(key, [])
            for pair in rule.get("UserIdGroupPairs", [])
        )
    ]
    if missing:
        raise Refusal(
            "\n".join(
                [
                    f"{name} does not allow all traffic between its members, so a job would hang. "
                    "Run:",
                    *missing,
                ]
            )
        )
