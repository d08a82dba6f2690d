import json
import os
import resource
import shutil

import pytest
import torch

from helpers import command
from installing import attempt
from made_up_aws import DLRT


def test_the_facts_are_this_machines_and_nothing_is_changed(tmp_path):
    result = attempt(DLRT, "doctor", "--json", "--pid", os.getpid(), "not yet", cwd=tmp_path)
    report = json.loads(result.stdout)
    facts, (place,) = report["facts"], report["facts"]["storage"]
    assert result.returncode == any(each["level"] == "failure" for each in report["findings"])
    assert facts["vcpus"] == len(os.sched_getaffinity(0))
    assert facts["kernel"] == os.uname().release
    assert facts["torch"]["version"] == torch.__version__ and "error" not in facts["dlrt"]
    assert facts["process"]["file_limit"] == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert facts.get("shm_bytes") in (None, shutil.disk_usage("/dev/shm").total)
    assert place["path"] == str(tmp_path / "not yet") and place["writable"]
    assert "metadata" not in facts and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("code", "seen"),
    [
        (
            "raise OSError('libcudnn.so.9: no such file')",
            "torch cannot be imported: OSError: libcudnn.so.9",
        ),
        (
            "import os; os.kill(os.getpid(), 9)",
            "torch cannot be imported: the import crashed Python (Killed)",
        ),
    ],
    ids=["raises", "dies"],
)
def test_it_says_why_torch_cannot_be_imported(tmp_path, code, seen):
    (tmp_path / "torch.py").write_text(code)
    script = f"ulimit -Sn 1024 && exec {DLRT} doctor"
    result = attempt("sh", "-c", script, PYTHONPATH=tmp_path, COLUMNS=200)
    assert result.returncode == 1
    assert f"FAILURE  {seen}" in result.stdout
    assert "WARNING  Each process is limited to 1024 open files." in result.stdout


def test_it_says_why_dlrts_extension_cannot_be_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['dlrt._C'] = None")
    result = attempt(DLRT, "doctor", PYTHONPATH=tmp_path)
    assert result.returncode == 1
    assert "dlrt cannot be imported" in result.stdout and "dlrt._C" in result.stdout
    assert "-m pip install --force-reinstall --no-deps" in result.stdout


def test_other_commands_point_to_the_doctor_when_torch_is_broken(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no good')")
    result = attempt(DLRT, "ls", tmp_path, PYTHONPATH=tmp_path)
    assert (result.returncode, result.stdout) == (
        2,
        "dlrt: no good\nTo find out more, run: dlrt doctor\n",
    )


def test_a_process_that_does_not_exist_is_refused():
    code, _, errors = command("doctor", "--pid", 2**30)
    assert code == 2 and f"there is no process {2**30}" in errors
