import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import dlrt
from dlrt import _compile_cache


@pytest.mark.slow
def test_a_job_on_an_empty_disk_compiles_nothing_again(tmp_path, bucket):
    def job(name):
        (disk := tmp_path / name).mkdir()
        variables = os.environ | {"TMPDIR": str(disk)}
        variables.pop("TORCHINDUCTOR_CACHE_DIR", None)
        words = [sys.executable, Path(__file__).with_name("compiled.py"), disk / "run", bucket]
        done = subprocess.run(words, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), "which is code" in done.stderr

    first, has_loaded = job("first")
    assert first["graphs"] > 0 and first["kernels"] > 0 and not has_loaded
    assert job("second") == ({"graphs": 0, "kernels": 0}, True)


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """A mirror with a cache, and the file that loading it would make."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    with dlrt.CheckpointManager(
        tmp_path / "a", {"x": torch.ones(1)}, mirror=tmp_path / "m"
    ) as each:
        each.step()
    file = tmp_path / "m/dlrt-compile-cache" / _compile_cache._archive_name()
    file.parent.mkdir()
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("ab/kernel.so", "../outside", "graphs", "contents"):
            archive.writestr(name, "")
    torch.compiler.reset()
    return file, tmp_path / "cache/ab/kernel.so"


def resume(directory, compiles=True, source=None, **options):
    with dlrt.CheckpointManager(directory, {"x": torch.ones(1)}, **options) as checkpoints:
        checkpoints.restore(source=source)
        if compiles:
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        checkpoints.step()


def test_the_cache_is_loaded_only_from_the_runs_own_mirror_by_a_job_that_compiles(
    tmp_path, planted
):
    resume(tmp_path / "b", mirror=tmp_path / "other", source=tmp_path / "m")
    torch.compiler.reset()
    resume(tmp_path / "c", mirror=tmp_path / "m", compile_cache=False)
    torch.compiler.reset()
    resume(tmp_path / "c", mirror=tmp_path / "m", compiles=False)
    assert not planted[1].exists()
    resume(tmp_path / "c", mirror=tmp_path / "m")
    assert planted[1].exists() and not (tmp_path / "outside").exists()


def test_a_damaged_cache_is_only_a_warning(tmp_path, planted):
    planted[0].write_bytes(planted[0].read_bytes()[:-30])
    with pytest.warns(UserWarning, match="cannot load torch.compile's cache"):
        resume(tmp_path / "b", mirror=tmp_path / "m")
    assert not planted[1].exists()


def test_another_version_or_gpu_has_another_cache(monkeypatch):
    names = {_compile_cache._archive_name()}
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    names.add(_compile_cache._archive_name())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for gpu, index in (("NVIDIA L4", 0), ("NVIDIA A10G", 0), ("NVIDIA A10G", 1)):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu=gpu: gpu)
        monkeypatch.setattr(torch.cuda, "current_device", lambda index=index: index)
        names.add(_compile_cache._archive_name())
    assert len(names) == 5
