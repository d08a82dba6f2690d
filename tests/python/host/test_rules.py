import os
import re
import shlex
import subprocess

import pytest

from helpers import ROOT
from made_up_hosts import AMAZON, KERNEL, RHEL, UBUNTU, P4d

HEALTHY = {"spot", "storage-shared"}


@pytest.fixture
def p4d(tmp_path, server, monkeypatch):
    for name in os.environ:
        if name.startswith(("NCCL_", "FI_", "CUDA_", "PYTORCH_", "LD_LIBRARY_PATH")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", "/home/nobody")
    return P4d(tmp_path, server, monkeypatch)


def variable(name, value):
    return lambda host: host.monkeypatch.setenv(name, value)


def file(path, text=""):
    return lambda host: host.write(path, text)


def without(path):
    return lambda host: host.remove(path)


def attribute(name, value):
    return lambda host: setattr(host, name, value)


def torch_says(**facts):
    return lambda host: host.torch.update(facts)


def facts_of(**others):
    return lambda host: host.others.update(others)


def metadata(path, text):
    return lambda host: host.server.put(path, text)


def mount(point, *fields):
    return lambda host: host.mounts.update({point: fields})


def serving(**attributes):
    return lambda host: vars(host.server).update(attributes)


unloaded, unseen = P4d.without_module, P4d.without_gpus_in_torch
in_container = file("/.dockerenv")
on_demand = metadata("instance-life-cycle", "on-demand")
tensorflow = {"version": "2.19.0", "gpus": 1, "policy": "float32", "xla": False}

# What is done to the healthy host; then each new finding, as "level check: a part of its text".
CASES = [
    ([unloaded], "failure gpu-module-unloaded: sudo modprobe nvidia"),
    ([unloaded, file("/sys/module/nouveau/refcnt")], "failure gpu-nouveau: update-initramfs"),
    ([unloaded, without("/lib/modules")], "failure gpu-no-driver: 1 GPU(s)"),
    (
        [unloaded, without("/lib/modules"), without("/sys/bus/pci")],
        "failure gpu-no-driver: is a p4d.24xlarge",
    ),
    (
        [unloaded, file("/proc/sys/kernel/osrelease", "6.9")],
        f"failure gpu-module-stale: built for {KERNEL}",
    ),
    ([unloaded, file("/sys/fs/selinux/enforce", 1)], "failure gpu-module-selinux: restorecon"),
    ([file("/sys/fs/selinux/enforce", 1)],),
    ([unseen, in_container, without("/dev/nvidiactl")], "failure gpu-not-passed: --gpus all"),
    (
        [unseen, lambda host: host.driver("580.65.06", "580.95.05")],
        "failure gpu-driver-mismatch: sudo reboot",
    ),
    (
        [unseen, lambda host: host.driver("570.86.15")],
        "failure gpu-driver-old: needs driver 580 or later",
    ),
    ([lambda host: host.driver("525.60.13"), torch_says(cuda="12.8")],),
    ([unseen, torch_says(cuda=None)], "failure torch-without-cuda: whl/cu130"),
    (
        [torch_says(architectures=["sm_70", "sm_86", "sm_90a"])],
        "failure gpu-architecture: is sm_80",
    ),
    ([torch_says(architectures=["compute_70"])],),
    ([torch_says(gpus=[{"name": "L4", "capability": 89}])],),
    ([torch_says(gpus=[{"name": "T4", "capability": 75}])], "note gpu-no-bf16: sm_75"),
    (
        [unseen, variable("CUDA_VISIBLE_DEVICES", "")],
        "failure gpu-hidden: unset CUDA_VISIBLE_DEVICES",
    ),
    ([unseen, torch_says(cuda_error="Error 802")], "failure gpu-unusable: Error 802"),
    (
        [attribute("torch", {"error": "OSError: libcudnn.so.9"})],
        "failure torch-import: --force-reinstall torch",
    ),
    (
        [facts_of(dlrt={"error": "undefined symbol", "rebuild": "pip it"})],
        "failure dlrt-import: pip it",
    ),
    (
        [
            file(
                "/opt/conda/envs/t f/lib/python3.9/site-packages/tensorflow-2.9.1.dist-info/RECORD"
            ),
            file("/opt/conda/envs/t f/conda-meta/history"),
        ],
        "note other-environment: conda activate '/opt/conda/envs/t f'",
    ),
    (
        [
            attribute("python", {"prefix": "/usr"}),
            attribute("torch", {"error": "ModuleNotFoundError: No module named 'torch'"}),
        ],
        "note other-environment: has torch 2.11.0",
        "failure torch-import: source /opt/pytorch/bin/activate",
    ),
    (
        [facts_of(tensorflow={"error": "ImportError: x"})],
        "warning tensorflow-import: ImportError: x",
    ),
    ([facts_of(tensorflow=tensorflow)], "note tensorflow-switches: auto-clustering is off"),
    (
        [facts_of(tensorflow=tensorflow | {"gpus": 0, "xla": True})],
        "warning tensorflow-no-gpu: and-cuda",
        "note tensorflow-switches: auto-clustering is on",
    ),
    ([torch_says(threads=8)], "warning threads: OMP_NUM_THREADS=4"),
    ([torch_says(gpus=[{"capability": 80}] * 2)], "note few-cores: only enough cores for 3 loader"),
    (
        [file("/sys/devices/system/cpu/cpu3/cpufreq/scaling_governor", "powersave")],
        "warning governor: powersave",
    ),
    ([file("/sys/devices/system/cpu/cpu3/cpufreq/scaling_governor", "performance")],),
    ([lambda host: host.limits(files=1024)], "warning open-files: ulimit -n 65536"),
    ([lambda host: host.limits(locked=8 << 20)], "failure locked-memory: 8 MiB"),
    ([lambda host: host.process(children=6)],),
    (
        [lambda host: host.process(files=9, limit=1024)],
        "warning process-files: 9 files open, and its limit is 1024",
    ),
    ([lambda host: host.process(children=16)], "warning process-workers: num_workers=5"),
    (
        [mount("/dev/shm", "0:2", "tmpfs", "shm", "rw,size=524288k")],
        "warning shared-memory: remount",
    ),
    ([mount("/dev/shm", "0:2", "tmpfs", "shm", "rw,size=8388608k")],),
    ([file("/proc/sys/net/core/somaxconn", 128)], "warning somaxconn: is 128"),
    ([file("/proc/sys/net/core/netdev_max_backlog", 1000)], "note netdev-backlog: is 1000"),
    ([attribute("paths", ["/opt/dlami/nvme/a"])], "warning storage-lost: on the instance store"),
    ([attribute("paths", ["/fsx2"])], "warning storage-lost: on EBS"),
    (
        [attribute("paths", ["/home"]), on_demand],
        "note storage-ebs: on EBS",
        "note on-demand: not spot",
    ),
    (
        [attribute("paths", ["/"]), without("/sys/block/nvme0n1"), on_demand],
        "note storage-local: ext4",
        "note on-demand: not spot",
    ),
    ([attribute("paths", ["/bucket/a"])], "warning storage-bucket: mirror="),
    ([attribute("free_bytes", 1 << 30)], "warning storage-space: only 1.00 GiB"),
    ([facts_of(place={"writable": False})], "warning storage-read-only: /fsx/runs"),
    ([variable("NCCL_SOCKET_IFNAME", "eth0")], "failure nccl-interface: set it to ens32"),
    (
        [file("/etc/nccl.conf", "NCCL_SOCKET_IFNAME=^docker0")],
        "warning nccl-interface-local: would use lo",
    ),
    ([variable("NCCL_SOCKET_IFNAME", "ens")],),
    ([variable("NCCL_P2P_DISABLE", "1")], "warning slow-variable: unset NCCL_P2P_DISABLE"),
    ([variable("NCCL_P2P_DISABLE", "0")],),
    ([variable("NCCL_IB_DISABLE", "0")], "note nccl-ib: no effect on EFA"),
    (
        [without("/sys/class/infiniband"), lambda host: host.limits(locked=65536)],
        "warning efa-absent: p4d.24xlarge",
    ),
    ([without("/sys/class/infiniband"), metadata("instance-type", "g5.xlarge")],),
    ([without("/opt/amazon/efa")], "warning efa-libfabric: efa_installer.sh"),
    ([without("/opt/amazon/ofi-nccl")], "warning efa-unused: aws-ofi-nccl"),
    ([variable("NCCL_NET", "Socket")], "warning efa-unused: unset NCCL_NET"),
    ([variable("FI_PROVIDER", "efa")], "note efa-variable: unset FI_PROVIDER"),
    ([variable("AWS_EC2_METADATA_DISABLED", "true")], "warning metadata-off: unset AWS_EC2"),
    ([serving(token_requests="hang")], "failure metadata-hop-limit: hop-limit 2"),
    ([serving(token_requests="hang", require_token=False)], "warning metadata-hop-limit: IMDSv1"),
    ([serving(failure=403)], "failure metadata-unreachable: status 403"),
    (
        [metadata("hibernation/configured", "true")],
        "warning hibernation: without leaving time to save",
    ),
    ([lambda host: host.server.clear()], "note placement-group: --strategy cluster"),
]


def test_a_healthy_p4d_with_efa_gets_only_notes(p4d):
    assert {name: each["level"] for name, each in p4d.findings().items()} == dict.fromkeys(
        HEALTHY, "note"
    )
    facts = p4d.facts()
    assert (facts["cores"], facts["vcpus"], facts["gpu"]["count"]) == (4, 8, 1)
    assert (facts["gpu"]["driver"], facts["metadata"]["security_groups"]) == (
        "580.95.05",
        ["sg-01"],
    )


@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: case[1].split(":")[0] if case[1:] else "quiet"
)
def test_one_change_to_a_healthy_host_gives_just_its_findings(p4d, case):
    changes, *expected = case
    for change in changes:
        change(p4d)
    found = p4d.findings()
    assert found.keys() - HEALTHY == {each.split()[1].rstrip(":") for each in expected}
    for each in expected:
        level, check, part = re.fullmatch(r"(\w+) (\S+): (.*)", each).groups()
        finding = found[check]
        assert finding["level"] == level
        assert part in " ".join(finding[key] for key in ("seen", "why", "fix"))
        assert finding["why"] and (finding["fix"] or level == "note")


def test_each_rule_has_a_case():
    sources = (path.read_text() for path in ROOT.glob("cpp/doctor/rules_*.cpp"))
    rules = re.findall(r'findings\.(?:failure|warning|note)\(\s*"([\w-]+)"', "".join(sources))
    covered = {each.split()[1].rstrip(":") for case in CASES for each in case[1:]}
    assert {rule for rule in rules if not rule.startswith("peers")} == covered | HEALTHY


def test_the_notes_of_a_healthy_host_go_with_their_cause(p4d):
    on_demand(p4d)
    p4d.paths = ["/home"]
    assert not HEALTHY & p4d.findings().keys()


def test_rhel_8_with_selinux_on_a_p3(p4d):
    p3 = p4d
    p3.write("/etc/os-release", RHEL.format("8.10"))
    p3.remove("/sys/devices/virtual/dmi")
    p3.remove("/sys/class/infiniband")
    p3.write("/sys/hypervisor/uuid", "ec2e1916-9099-7caf-fd21-012345abcdef")
    p3.server.put("instance-type", "p3.2xlarge")
    p3.write("/sys/fs/selinux/enforce", 1)
    p3.write("/proc/sys/net/core/somaxconn", 128)
    p3.limits(files=1024, hard=4096, locked=65536)
    p3.without_module()
    found = p3.findings()
    assert found.keys() - HEALTHY == {
        "gpu-module-selinux",
        "gpu-architecture",
        "gpu-no-bf16",
        "open-files",
        "somaxconn",
    }
    assert "whl/cu126" in found["gpu-architecture"]["fix"]
    assert "ulimit" not in found["open-files"]["fix"]  # The hard limit is too low for that.


def test_a_container_with_64_mb_of_shared_memory_is_told_dockers_options(p4d):
    in_container(p4d)
    p4d.mounts["/dev/shm"] = "0:2", "tmpfs", "shm", "rw,size=65536k,inode64"
    p4d.mounts["/"] = "0:3", "overlay", "overlay", "rw,lowerdir=/a:/b"
    p4d.paths = ["/workspace"]
    p4d.limits(files=1024, hard=1024, locked=65536)
    found = p4d.findings()
    assert found.keys() == {"spot", "shared-memory", "storage-lost", "open-files", "locked-memory"}
    assert "64 MiB" in found["shared-memory"]["seen"]
    assert "lost with the container" in found["storage-lost"]["why"]
    options = [
        found[name]["fix"].split()[2] for name in ("shared-memory", "open-files", "locked-memory")
    ]
    assert options == ["--shm-size=8g", "--ulimit", "--ulimit"]


@pytest.mark.parametrize(
    ("release", "part"),
    [
        (UBUNTU, "apt-get install"),
        (AMAZON, "repos/amzn2023/"),
        (RHEL.format("8.10"), "repos/rhel8/"),
        (RHEL.format("9.4"), "repos/rhel9/"),
    ],
    ids=["Ubuntu", "Amazon Linux", "RHEL 8", "RHEL 9"],
)
def test_the_command_that_installs_a_driver_is_the_distributions(p4d, release, part):
    p4d.write("/etc/os-release", release)
    p4d.without_module()
    p4d.remove("/lib/modules")
    fix = p4d.findings()["gpu-no-driver"]["fix"]
    assert part in fix
    subprocess.run(["bash", "-n", "-c", fix], check=True)


def test_each_path_gets_the_kind_of_its_own_mount(p4d):
    p4d.paths = ["/my efs/a", "/fsx", "/opt/dlami/nvme/x/y", "/opt/dlami", "/dev/shm/a"]
    kinds = [place["kind"] for place in p4d.facts()["storage"]]
    assert kinds == ["EFS", "Lustre", "the instance store", "EBS", "memory"]


def test_a_path_stays_one_word_in_a_fix(p4d):
    p4d.paths, p4d.free_bytes = ["/fsx/it's $(a) `b`; é"], 0
    assert shlex.split(p4d.findings()["storage-space"]["fix"])[-1] == p4d.paths[0]


def test_only_variables_that_bear_on_training_are_gathered(p4d, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made up")
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    assert p4d.facts()["variables"] == {"NCCL_ALGO": "Ring", "OMP_NUM_THREADS": "1"}
