"""The script's own files in a run's directory."""

import os
import shutil

import pytest

import dlrt
from helpers import small_state


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def mirror(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else tmp_path / "mirror"


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def others(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    found = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    return {k: v for k, v in found.items() if not k.startswith((".", "step-0", "status.json"))}


def job(folder, mirror, work=lambda checkpoints: None, **options):
    with dlrt.CheckpointManager(folder, small_state(), mirror=mirror, **options) as checkpoints:
        checkpoints.restore()
        checkpoints.step()
        work(checkpoints)
    return others(folder)


def test_they_come_back_as_the_last_job_left_them(mirror, tmp_path):
    kept = {"a b/é/+%.yaml": b"lr: 1", "empty": b"", "big.bin": os.urandom(2**25 + 1)}

    def work(checkpoints):
        write(tmp_path / "a", kept | {"log": b"1", "old/x": b"2"})
        checkpoints.wait()
        write(tmp_path / "a", {"log": b"3"})
        shutil.rmtree(tmp_path / "a/old")

    job(tmp_path / "a", mirror, work)
    assert job(tmp_path / "b", mirror) == kept | {"log": b"3"}


def test_what_came_back_is_not_uploaded_again(tmp_path):
    write(tmp_path / "a", {"log": b"1"})
    job(tmp_path / "a", tmp_path / "mirror")
    before = (tmp_path / "mirror/dlrt-files/log").stat().st_ino
    job(tmp_path / "b", tmp_path / "mirror")
    assert (tmp_path / "mirror/dlrt-files/log").stat().st_ino == before


def test_a_log_that_a_new_disk_begins_again_loses_nothing(mirror, tmp_path):
    write(tmp_path / "a", {"log": b"first job", "config": b"same"})
    job(tmp_path / "a", mirror)
    write(tmp_path / "b", {"log": b"second", "config": b"same"})
    job(tmp_path / "b", mirror)
    expected = {"log": b"second", "log.job-1": b"first job", "config": b"same"}
    assert job(tmp_path / "c", mirror) == expected


def test_an_old_disk_gets_what_a_later_job_wrote(tmp_path):
    mirror = tmp_path / "mirror"
    write(tmp_path / "a", {"best": b"1"})
    job(tmp_path / "a", mirror)
    job(tmp_path / "b", mirror, lambda _: write(tmp_path / "b", {"best": b"2"}))
    assert job(tmp_path / "a", mirror) == job(tmp_path / "c", mirror) == {"best": b"2"}


def test_hidden_files_links_and_other_runs_stay_behind(tmp_path):
    write(tmp_path / "a", {".env": b"key", "x/.aws/credentials": b"key", "x/kept": b""})
    (tmp_path / "a/data").symlink_to(tmp_path / "a/x")
    os.mkfifo(tmp_path / "a/pipe")
    job(tmp_path / "a/inner", None)
    job(tmp_path / "a", tmp_path / "mirror")
    found = (tmp_path / "mirror/dlrt-files").rglob("*")
    assert sorted(path.name for path in found) == ["kept", "x"]


@pytest.mark.parametrize(
    ("choice", "expected"), [(True, []), (False, []), (["lo*"], ["logs/a"]), ("logs", ["logs/a"])]
)
def test_of_a_checkout_only_what_is_named_is_mirrored(choice, expected, tmp_path):
    write(tmp_path / "a", {".git/HEAD": b"", "key.pem": b"", "logs/a": b""})
    job(tmp_path / "a", tmp_path / "mirror", mirror_files=choice)
    assert list(job(tmp_path / "b", tmp_path / "mirror")) == expected


def test_a_working_directory_is_not_mirrored(tmp_path, monkeypatch):
    write(tmp_path / "a", {"sub/key.pem": b""})
    monkeypatch.chdir(tmp_path / "a/sub")
    job(tmp_path / "a", tmp_path / "mirror")
    assert not (tmp_path / "mirror/dlrt-files").exists()


def test_a_name_that_no_key_can_hold_is_reported_and_holds_up_nothing(mirror, tmp_path):
    write(tmp_path / "a", {os.fsdecode(b"\xff"): b"", "good": b""})
    with pytest.warns(UserWarning, match="is not copied to"):
        job(tmp_path / "a", mirror)
    assert list(job(tmp_path / "b", mirror)) == ["good"]
    with pytest.raises(ValueError, match="directly in the run's directory"):
        job(tmp_path / "a", mirror, mirror_files=["logs/*.txt"])
