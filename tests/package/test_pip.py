"""The installers fetch build tools, so most of these need a package index."""

import json
import os
import shutil
import sys

import pytest
import torch

from helpers import ROOT
from installing import Environment, attempt, copy_of_the_checkout, succeed

pytestmark = pytest.mark.slow

MINOR = ".".join(torch.__version__.split(".")[:2])
slow = pytest.mark.skipif(
    not os.environ.get("DLRT_FULL_INSTALL"), reason="builds for minutes; set DLRT_FULL_INSTALL=1"
)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


def test_pip_pins_the_installed_torch_and_would_not_replace_it(environment, tmp_path):
    environment.with_made_up_torch("2.12.0.dev20260101+cu130")
    succeed(*environment.pip, "install", "--dry-run", "--report", tmp_path / "plan.json", ROOT)
    plan = json.loads((tmp_path / "plan.json").read_text())["install"]
    planned = {entry["metadata"]["name"]: entry["metadata"] for entry in plan}
    assert planned.keys() >= {"awscrt", "botocore", "dlrt", "numpy", "tqdm"}
    assert not [name for name in planned if name.startswith(("torch", "nvidia"))]
    assert "torch==2.12.*" in planned["dlrt"]["requires_dist"]


def test_uv_is_stopped_from_replacing_a_torch_that_the_build_cannot_see(environment):
    environment.with_made_up_torch("2.12.1")
    command = ["uv", "pip", "install", "--dry-run", "--python", environment.python, ROOT]
    refused = attempt(*command)
    assert refused.returncode != 0
    assert "DLRT_TARGET_PYTHON=" in refused.stdout
    plan = succeed(*command, DLRT_TARGET_PYTHON=environment.python)
    assert "+ dlrt" in plan
    assert "torch" not in plan.replace(str(environment.python.parents[1]), "")


def test_a_torch_that_is_too_old_is_refused_and_kept(environment):
    environment.with_made_up_torch("2.9.1")
    finder = ROOT / "cmake" / "installed_torch.py"
    result = attempt(sys.executable, finder, DLRT_TARGET_PYTHON=environment.python)
    assert result.returncode != 0
    assert "needs torch>=2.11" in result.stdout
    assert "is torch 2.9" in result.stdout


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///src/my%20dlrt", "dir_info": {}}, "'/src/my dlrt'"),
        ({"url": "file:///src", "dir_info": {"editable": True}}, "--editable /src"),
        ({"url": "file:///r", "vcs_info": {"vcs": "git", "commit_id": "ab"}}, "git+file:///r@ab"),
        ({"url": "file:///dlrt.whl", "archive_info": {}}, ".  # in a checkout of dlrt"),
    ],
    ids=["folder", "editable", "git", "wheel"],
)
def test_importing_under_another_torch_gives_the_command_that_mends_it(environment, origin, source):
    environment.with_made_up_torch("2.13.0+cpu")
    environment.with_metadata("dlrt", "0.1.0", "Requires-Dist: torch==2.11.*")
    (environment.packages / "dlrt-0.1.0.dist-info/direct_url.json").write_text(json.dumps(origin))
    for package in ("dlrt", "_dlrt_tools"):
        (environment.packages / package).symlink_to(ROOT / "python" / package)
    *_, error, command = attempt(environment.python, "-c", "import dlrt").stdout.splitlines()
    assert error.startswith("ImportError: this dlrt was built for torch 2.11, but torch 2.13.0+cpu")
    flags = "--force-reinstall --no-deps --no-cache-dir"
    assert command == f"  {environment.python} -m pip install {flags} {source}"


def assert_the_demo_runs(environment, source):
    script = shutil.copy(source / "examples" / "digits.py", source.parent)
    shutil.rmtree(source)
    command = [environment.python, script, "--checkpoints", "{dir}"]
    dlrt = environment.python.with_name("dlrt")
    output = succeed(dlrt, "drill", "--kills=1", "--notices=1", "--", *command, cwd=source.parent)
    assert "held-out digits" in output


@slow
def test_a_wheel_pins_its_torch_and_runs_the_demo(environment, tmp_path):
    source = copy_of_the_checkout(tmp_path / "source")
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    succeed(*environment.with_this_torch().pip, "install", "--no-index", *tmp_path.glob("*.whl"))
    (metadata,) = environment.packages.glob("dlrt-*/METADATA")
    assert f"Requires-Dist: torch=={MINOR}.*" in metadata.read_text()
    assert_the_demo_runs(environment, source)


@slow
def test_an_install_from_git_keeps_torch_and_runs_the_demo(environment, tmp_path):
    source = copy_of_the_checkout(tmp_path / "source")
    succeed(*environment.with_this_torch().pip, "install", f"git+{source.as_uri()}")
    assert (environment.packages / "torch").is_symlink()
    assert_the_demo_runs(environment, source)


@slow
def test_an_empty_environment_gets_a_torch(environment, tmp_path):
    source = copy_of_the_checkout(tmp_path / "source")
    succeed(*environment.pip, "install", source, "scikit-learn")
    assert_the_demo_runs(environment, source)
    shutil.rmtree(environment.packages)  # Gigabytes, which pytest would keep.
