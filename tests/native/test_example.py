"""examples/native, built as its CMakeLists.txt says."""

import re
import shutil
import subprocess
import sys

import pytest

import example_data
from helpers import ROOT, command, eventually
from installing import attempt, succeed
from launching import FULL_DRILL, dlrt_command, torchrun

pytestmark = pytest.mark.slow


def accuracies(output):
    return [float(each) for each in re.findall(r"accuracy ([\d.]+)%", output)]


def test_the_native_example_learns_mnist_under_a_drill_and_python_can_finish_its_run(tmp_path):
    """One test, since each would need a build of its own."""
    mnist, build = example_data.mnist(tmp_path), tmp_path / "build"
    source = shutil.copytree(ROOT / "examples" / "native", tmp_path / "source")
    package = succeed(sys.executable, "-m", "dlrt", "--cmake-dir").strip()
    succeed("cmake", "-G", "Ninja", "-S", source, "-B", build, f"-Ddlrt_DIR={package}")
    succeed("cmake", "--build", build)
    train = build / "train"

    counts = ["--kills", 10, "--notices", 5] if FULL_DRILL else ["--kills", 1, "--notices", 1]
    counts += ["--resize"] if FULL_DRILL else ["--ranks", "1,3"]
    launcher = ["env", "CUDA_VISIBLE_DEVICES=", *torchrun(1, "--no-python")]
    output = dlrt_command("drill", *counts, "--seed", 0, "--", *launcher, train, mnist, "{dir}")
    straight, interrupted = accuracies(output)
    assert straight == interrupted >= 96

    run, example = tmp_path / "run", [sys.executable, ROOT / "examples" / "mnist.py", mnist]
    with subprocess.Popen([train, mnist, run]) as native:
        eventually(lambda: any(run.glob("step-*")), 60)
        native.terminate()
    assert native.returncode == 75
    assert accuracies(succeed(*example, "--checkpoints", run)) == [pytest.approx(98, abs=2)]
    assert "finished at step 750" in command("report", run, "--out", tmp_path / "page.html")[1]

    result = attempt(train, tmp_path / "nowhere", run)
    assert (result.returncode, "has no t10k-images" in result.stdout) == (1, True)
