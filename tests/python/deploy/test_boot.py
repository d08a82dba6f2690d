"""The template's boot script and provision.sh, under a made-up root with made-up commands."""

import io
import json
import os
import re
import subprocess
import tarfile
from importlib.metadata import distribution

import pytest

from _dlrt_tools.aws.member import find_fault
from helpers import ROOT
from stack_template import RESOURCES

SETTINGS = {"AWS::Region": "us-east-1", "Name": "b", "Source": "abc", "ImageId": "ami-1"}
SETTINGS |= {"Queue": "https://queue", "Threads": "2"}
AWS = """
[ -e "$CLOUD/offline" ] && exit 1
[ "$1" = s3 ] || { echo the-group; exit; }
from=${@: -2:1} to=${@: -1}
from=${from/s3:\\//$CLOUD} to=${to/s3:\\//$CLOUD}
[ "$to" = - ] && exec cat "$from"
mkdir -p "${to%/*}"
if [ "$from" = - ]; then cat >"$to"; elif [ -e "$from" ]; then cp -r "${from/%\\//\\/.}" "$to"; fi
"""
PYTHON = """
[ -e "$CLOUD/broken" ] && [ "$1" = -I ] && exit 1
[[ " $* " != *" wheel "* ]] || touch "${@: -2:1}/dlrt-1-cp312-linux.whl"
"""


def rooted(text, root):
    return re.sub(r"(?<![\w}])/(opt|etc|var|usr/local|snap)/", rf"{root}/\1/", text)


def boot(tmp_path, name, has_dlrt=False):
    """Returns the commands that it ran, and its root."""
    root, cloud = tmp_path / name, tmp_path / "cloud"
    programs = dict.fromkeys(["apt-get", "useradd", "systemctl", "poweroff"], "") | {"aws": AWS}
    files = {f"bin/{key}": body for key, body in programs.items()}
    files |= {"opt/pytorch/bin/python": PYTHON, "opt/pytorch/bin/dlrt": ""}
    for path, body in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f'#!/bin/bash\necho "${{0##*/}} $*" >>{root}/calls\n{body}')
        (root / path).chmod(0o755)
    for program in [
        "bash",
        "cat",
        "cp",
        "date",
        "install",
        "mkdir",
        "sleep",
        "tail",
        "tar",
        "gzip",
        "timeout",
        "touch",
        "wc",
    ]:
        (root / "bin" / program).symlink_to(f"/usr/bin/{program}")
    for folder in ("etc/systemd/system", "var/lib/cloud/data", "var/log"):
        (root / folder).mkdir(parents=True)
    (root / "var/lib/cloud/data/instance-id").write_text(name)
    (root / "var/log/cloud-init-output.log").write_text("booted")
    if has_dlrt:
        (root / "etc/systemd/system/dlrt-worker.service").touch()
    (cloud / "b/sources").mkdir(parents=True, exist_ok=True)
    with tarfile.open(cloud / "b/sources/abc.tar.gz", "w:gz") as archive:
        for file in ("deploy/provision.sh", "deploy/dlrt-worker.service"):
            member, text = tarfile.TarInfo(file), rooted((ROOT / file).read_text(), root).encode()
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))

    launch = RESOURCES["LaunchTemplate"]["Properties"]["LaunchTemplateData"]
    script = launch["UserData"]["Fn::Base64"]["Sub"][0]
    script = rooted(re.sub(r"\$\{([\w:]+)\}", lambda found: SETTINGS[found[1]], script), root)
    variables = dict(PATH=root / "bin", CLOUD=cloud, AWS_EC2_METADATA_DISABLED="true")
    subprocess.run(["/bin/bash", "-c", script], env=variables, timeout=60, check=False)
    return (root / "calls").read_text(), root


def state_of(tmp_path, name):
    return json.loads((tmp_path / "cloud/b/workers" / name / "status").read_text())["state"]


def test_the_first_worker_builds_dlrt_and_a_later_one_takes_its_wheel(tmp_path):
    first, later = boot(tmp_path, "i-1")[0], boot(tmp_path, "i-2")[0]
    assert " wheel --no-deps" in first and " wheel --no-deps" not in later
    for calls in (first, later):
        assert "dlrt-1-cp312-linux.whl[aws]" in calls and "poweroff" not in calls
        assert calls.endswith("systemctl enable --now --no-block dlrt-worker\n")
    assert state_of(tmp_path, "i-2") == "installing"


def test_an_image_with_dlrt_installs_nothing_and_gets_every_setting_of_the_unit(tmp_path):
    calls, root = boot(tmp_path, "i-1", has_dlrt=True)
    given = dict(line.split("=") for line in (root / "etc/dlrt-worker.env").read_text().split())
    needed = re.findall(r"\$\{(\w+)\}", (ROOT / "deploy/dlrt-worker.service").read_text())
    assert "python" not in calls and set(needed) <= given.keys()
    assert (given["GROUP"], given["INSTANCE"], given["OMP_NUM_THREADS"]) == (
        "the-group",
        "i-1",
        "2",
    )


@pytest.mark.parametrize("trouble", ["broken", "offline"])
def test_a_boot_that_fails_leaves_no_wheel_and_powers_off(tmp_path, trouble):
    (tmp_path / "cloud").mkdir()
    (tmp_path / "cloud" / trouble).touch()
    calls, _ = boot(tmp_path, "i-1")
    assert "--health-status Unhealthy" in calls and calls.endswith("poweroff \n")
    assert not list(tmp_path.glob("cloud/**/*.whl")) and "systemctl" not in calls
    if trouble == "broken":
        assert state_of(tmp_path, "i-1") == "broken"
        assert (tmp_path / "cloud/b/workers/i-1/boot.log").read_text() == "booted"


def test_the_installed_source_has_all_that_a_worker_builds_from():
    with tarfile.open(distribution("dlrt").locate_file("dlrt/share/source.tar.gz")) as archive:
        names = set(archive.getnames())
    folders = ("bindings", "cmake", "cpp", "deploy", "python")
    needed = {
        str(path.relative_to(ROOT))
        for path in (ROOT / "pyproject.toml", *(e for f in folders for e in (ROOT / f).rglob("*")))
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    assert needed <= names


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_is_a_fault(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    for slot, kind in (("switch", "0x068000"), ("gpu", "0x030200")):
        assert find_fault(tmp_path, tmp_path) is None
        (device := tmp_path / "sys/bus/pci/devices" / slot).mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n")
        (device / "class").write_text(f"{kind}\n")
    assert "torch sees 0 of 1 GPUs" in find_fault(tmp_path, tmp_path)
