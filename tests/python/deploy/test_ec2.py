import json
import sys
import uuid

import pytest

from helpers import command

pytestmark = pytest.mark.slow


def succeed(*words):
    code, out, errors = command("aws", *words)
    assert code == 0, errors
    return out


def refusal(*words):
    code, _, errors = command("aws", *words)
    assert code == 2
    return errors


def first_column(out):
    return [line.split()[0] for line in out.splitlines()[1:]]


def request_in(out):
    return json.loads(out[out.index("{") : out.rindex("}") + 1])


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ([], [4, 2, 3]),
        (["--torch", "2.11", "--distribution", "ubuntu-24.04"], [2]),
        (["--distribution", "Amazon Linux 2023"], [3]),
        (["--torch", "2.1"], [5]),
        (["--distribution", "rhel-8"], [7]),
        (["--name", "dlrt-*"], [8]),
    ],
)
def test_the_newest_images_are_listed(aws, options, numbers):
    assert first_column(succeed("ami", *options)) == [f"ami-{number:08x}" for number in numbers]


def test_no_image_is_an_error(aws):
    assert "no matching image was found in eu-west-1" in refusal(
        "ami", "--torch", "9.9", "--region", "eu-west-1"
    )


def test_the_types_that_fit_are_listed_by_the_memory_that_their_gpus_are_sold_with(aws):
    rows = {
        line.split()[0]: line.split()[1:]
        for line in succeed("instances", "--gpu-memory", 24).splitlines()
    }
    assert rows["g5.xlarge"][:7] == ["1", "x", "A10G", "24", "4", "250", "no"]
    assert rows["p4d.24xlarge"][:7] == ["8", "x", "A100", "40", "12", "8000", "yes"]
    assert not {"g4dn.xlarge", "g4ad.xlarge", "m5.large"} & rows.keys()


@pytest.fixture
def cluster(aws):
    """The options for two nodes, whose security group has no rule yet."""
    ec2, name = aws("ec2"), uuid.uuid4().hex
    subnet = ec2.describe_subnets()["Subnets"][0]
    group = ec2.create_security_group(GroupName=name, Description="x", VpcId=subnet["VpcId"])[
        "GroupId"
    ]
    return [
        "launch",
        "--count",
        2,
        "--name",
        name,
        "--subnet",
        subnet["SubnetId"],
        "--security-group",
        group,
    ]


def allow(aws, group, *ways):
    for way in ways:
        rule = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
        getattr(aws("ec2"), f"authorize_security_group_{way}")(GroupId=group, IpPermissions=[rule])


def named(aws, name):
    found = aws("ec2").describe_instances(Filters=[{"Name": "tag:Name", "Values": [name]}])
    return [each for group in found["Reservations"] for each in group["Instances"]]


def test_a_launch_shows_its_request_and_starts_nothing_without_yes(aws):
    options = "launch", "--type", "g5.xlarge", "--name", (name := uuid.uuid4().hex)
    request = request_in(succeed(*options))
    assert request["MetadataOptions"] == {
        "HttpEndpoint": "enabled",
        "HttpTokens": "required",
        "HttpPutResponseHopLimit": 2,
    }
    assert request["BlockDeviceMappings"][0]["Ebs"]["VolumeType"] == "gp3"
    assert request["ImageId"] == "ami-00000004" and "Placement" not in request
    assert named(aws, name) == []

    out = succeed(*options, "--yes")
    (instance,) = named(aws, name)
    assert request_in(out) == request and instance["InstanceLifecycle"] == "spot"
    assert out.endswith(f"--instance-ids {instance['InstanceId']}\n")
    assert "InstanceMarketOptions" not in request_in(succeed(*options, "--on-demand"))


def test_several_nodes_get_a_placement_group_and_efa_on_each_card(aws, cluster):
    options = *cluster, "--type", "p4d.24xlarge"
    allow(aws, cluster[-1], "ingress")
    errors = refusal(*options, "--yes")
    assert "authorize-security-group-egress" in errors and "ingress" not in errors
    allow(aws, cluster[-1], "egress")
    request = request_in(succeed(*options))
    cards = [
        (each.get("NetworkCardIndex", 0), each["InterfaceType"])
        for each in request["NetworkInterfaces"]
    ]
    assert cards == [(0, "efa"), (1, "efa-only"), (2, "efa-only"), (3, "efa-only")]
    assert request["Placement"] == {"GroupName": cluster[4]} and request["MinCount"] == 2
    assert named(aws, cluster[4]) == []


def test_hibernation_is_set_up_where_the_type_allows_it(aws):
    request = request_in(succeed("launch", "--type", "m5.large", "--hibernate"))
    assert request["HibernationOptions"] == {"Configured": True}
    assert (
        request["InstanceMarketOptions"]["SpotOptions"]["InstanceInterruptionBehavior"]
        == "hibernate"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--hibernate"], "g5.xlarge cannot hibernate"),
        (["--count", 2], "need a --subnet and a --security-group"),
        (["--throughput", 1000], "Pass --iops 4000"),
        (["--disk-gb", 1], "Pass --disk-gb"),
        (["--image", "ami-0000ffff"], "dlrt aws ami"),
        (["--type", "g5.huge"], "dlrt aws instances"),
    ],
)
def test_a_request_that_cannot_work_is_refused(aws, options, message):
    assert message in refusal("launch", "--type", "g5.xlarge", "--yes", *options)


def image(number):
    return f"""<imagesSet><item><imageId>ami-{number}</imageId>
        <creationDate>2026-0{number}-01</creationDate>
        <name>Deep Learning AMI GPU PyTorch 2.11 (Ubuntu 24.04)</name>
        <rootDeviceName>/dev/sda1</rootDeviceName><blockDeviceMapping/></item></imagesSet>"""


def kind(name):
    return f"""<instanceTypeSet><item><instanceType>{name}</instanceType>
        <vCpuInfo><defaultVCpus>8</defaultVCpus></vCpuInfo>
        <memoryInfo><sizeInMiB>1</sizeInMiB></memoryInfo>
        <networkInfo><efaSupported>true</efaSupported></networkInfo>
        <processorInfo><supportedArchitectures><item>x86_64</item>
        </supportedArchitectures></processorInfo>
        <placementGroupInfo><supportedStrategies><item>cluster</item>
        </supportedStrategies></placementGroupInfo>
        <gpuInfo><gpus><item><name>L4</name><manufacturer>NVIDIA</manufacturer><count>1</count>
        <memoryInfo><sizeInMiB>22888</sizeInMiB></memoryInfo></item></gpus></gpuInfo></item></instanceTypeSet>"""


def price(name, zone, dollars, day):
    return f"""<spotPriceHistorySet><item><instanceType>{name}</instanceType>
        <spotPrice>{dollars}</spotPrice>
        <availabilityZone>{zone}</availabilityZone><timestamp>2026-01-0{day}T00:00:00Z</timestamp></item></spotPriceHistorySet>"""


def add_pages(server, action, *pages):
    for number, page in enumerate(pages, 1):
        server.add(action, page + f"<nextToken>{number}</nextToken>" * (number < len(pages)))


def test_every_page_of_a_reply_is_read(scripted):
    add_pages(scripted, "DescribeImages", image(1), "", image(2))
    assert first_column(succeed("ami")) == ["ami-2"]
    assert [request.get("NextToken") for request in scripted.requests] == [None, "1", "2"]
    assert scripted.requests[0]["Owner.1"] == "amazon"  # Anybody can give an image such a name.

    add_pages(scripted, "DescribeInstanceTypes", kind("a"), kind("b"), kind("c"))
    prices = (
        price("b", "x", 2, 2),
        price("b", "x", 0.1, 1),
        price("b", "y", 3, 1),
        price("c", "y", 1, 1),
    )
    add_pages(scripted, "DescribeSpotPriceHistory", *prices)
    rows = [line.split() for line in succeed("instances").splitlines()[1:]]
    assert [(row[0], *row[-2:]) for row in rows] == [
        ("c", "1.000", "y"),
        ("b", "2.000", "x"),
        ("a", "not", "offered"),
    ]


def test_a_size_that_no_gpu_has_is_an_error(scripted):
    scripted.add("DescribeInstanceTypes", kind("a"))
    assert "has 25 GB; the largest has 24" in refusal("instances", "--gpu-memory", 25)


def test_throttling_is_retried_and_then_explained(scripted):
    scripted.add_error("DescribeImages", 503, "RequestLimitExceeded")
    scripted.add("DescribeImages", image(1))
    scripted.add_error("DescribeImages", 503, "RequestLimitExceeded")
    assert first_column(succeed("ami")) == ["ami-1"]
    assert "AWS is limiting this account's requests" in refusal("ami")


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (
            500,
            "InsufficientInstanceCapacity",
            "no capacity for that now, and no instance was started",
        ),
        (400, "MaxSpotInstanceCountExceeded", "Service Quotas"),
        (403, "UnauthorizedOperation", "Add that action"),
        (401, "AuthFailure", "aws configure"),
    ],
)
def test_a_refused_launch_says_what_to_do(scripted, status, code, message):
    scripted.add("DescribeInstanceTypes", kind("a"))
    scripted.add("DescribeImages", image(1))
    scripted.add_error("RunInstances", status, code)
    errors = refusal("launch", "--type", "a", "--yes")
    assert code in errors and message in errors
    # So a retry cannot start a second set.
    assert (
        len({each["ClientToken"] for each in scripted.requests if each["Action"] == "RunInstances"})
        == 1
    )


@pytest.mark.parametrize("exists", [False, True])
def test_a_placement_group_is_made_only_with_yes_and_if_it_is_missing(scripted, exists):
    groups = "<groups><item><groupId>sg</groupId></item></groups>"
    rule = f"<item><ipProtocol>-1</ipProtocol>{groups}</item>"
    rules = (
        f"<ipPermissions>{rule}</ipPermissions><ipPermissionsEgress>{rule}</ipPermissionsEgress>"
    )
    scripted.add("DescribeInstanceTypes", kind("a"))
    scripted.add("DescribeImages", image(1))
    scripted.add(
        "DescribeSecurityGroups", f"<securityGroupInfo><item>{rules}</item></securityGroupInfo>"
    )
    scripted.add(
        "DescribePlacementGroups", f"<placementGroupSet>{'<item/>' * exists}</placementGroupSet>"
    )
    scripted.add("CreatePlacementGroup", "")
    scripted.add(
        "RunInstances", "<instancesSet><item><instanceId>i-1</instanceId></item></instancesSet>"
    )
    options = "launch", "--type=a", "--count=2", "--subnet=s", "--security-group=sg"
    succeed(*options)
    succeed(*options, "--yes")
    changes = [
        each["Action"] for each in scripted.requests if not each["Action"].startswith("Describe")
    ]
    assert changes == ["CreatePlacementGroup"] * (not exists) + ["RunInstances"]
    assert scripted.requests[-1]["NetworkInterface.1.InterfaceType"] == "efa"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "aws sso login"),
        (["AWS_DEFAULT_REGION"], "Pass --region"),
    ],
)
def test_missing_credentials_or_region_are_explained(scripted, monkeypatch, names, message):
    for name in names:
        monkeypatch.delenv(name)
    assert message in refusal("ami") and scripted.requests == []


def test_without_boto3_it_says_what_to_install(scripted, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.exceptions", None)
    assert "pip install boto3" in refusal("ami")
