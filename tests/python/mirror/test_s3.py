import json
import os
import random
import shutil
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

import pytest
import torch
from safetensors.torch import load_file

import dlrt
import s3
from dlrt._storage.aws import aws
from dlrt._storage.stage import stage as stage_dataset
from helpers import (
    assert_same,
    command,
    eventually,
    fine_tuning_state,
    small_state,
    snapshot,
    status,
    train,
    train_and_save,
)
from launching import FULL_DRILL

pytestmark = pytest.mark.slow


def test_a_run_goes_through_s3_and_each_command_reads_it_there(run, bucket, link, tmp_path):
    state = fine_tuning_state()
    with dlrt.CheckpointManager(run, state, mirror=bucket + "/", keep_last=2) as checkpoints:
        train_and_save(checkpoints, state, 2)
        before = link.sent
        train(state)
        saved = checkpoints.save(3)
        saved.record(loss=0.25)
    assert link.sent - before < 0.06 * 2**21 + 30_000, "the frozen base went again"
    local = run.rename(tmp_path / "old disk")

    other = fine_tuning_state(seed=1)
    assert dlrt.CheckpointManager(run, other, mirror=bucket).restore() == 3
    assert_same(snapshot(other), snapshot(state))

    listed = json.loads(command("ls", local, "--json")[1])["checkpoints"]
    assert [(each["step"], each["places"]) for each in listed] == [
        (n, ["here", "mirror"]) for n in (2, 3)
    ]
    assert listed[1]["metrics"] == {"loss": 0.25}
    assert command("diff", local, f"{bucket}/{saved.path.name}")[0] == 0
    assert command("export", bucket, tmp_path / "m.safetensors")[0] == 0
    assert_same(load_file(tmp_path / "m.safetensors"), dict(state["model"].state_dict()))

    fresh = fine_tuning_state(seed=2)
    warm = dlrt.CheckpointManager(tmp_path / "warm", fresh)
    assert warm.restore(source=f"{bucket}/{saved.path.name}", only="model") == 0
    assert_same(snapshot(fresh)["model"], snapshot(state)["model"])
    assert not any((tmp_path / "warm").iterdir())

    damaged = f"{bucket}/{saved.path.name}/model.part.safetensors"
    aws("s3", "cp", str(local / saved.path.name / "optimizer.safetensors"), damaged)
    code, output, _ = command("verify", bucket)
    assert code == 1 and damaged in output and "1 good, 1 damaged" in output


def test_missing_access_shows_at_the_start_with_its_remedy(run, bucket, link, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")

    def manager(place=bucket):
        return dlrt.CheckpointManager(run, small_state(), mirror=place)

    with pytest.raises(dlrt.CheckpointError, match=r"cannot list s3://absent/a.*aws s3 mb"):
        manager("s3://absent/a").restore()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    with pytest.raises(dlrt.CheckpointError, match=r"cannot write to the mirror.*s3:PutObject"):
        manager().step()
    link.cut_after(0)
    with pytest.raises(dlrt.CheckpointError, match="cannot list"):
        manager().restore()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(dlrt.CheckpointError, match="put `aws` on the PATH"):
        manager().restore()


@pytest.mark.parametrize("seed", range(20) if FULL_DRILL else [1])
def test_an_upload_that_is_cut_counts_for_nothing_and_is_tried_again(
    run, bucket, link, tmp_path, monkeypatch, seed
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    weights = {"w": torch.ones(2_500_000)}  # Large enough to go in parts.
    with dlrt.CheckpointManager(run, weights, mirror=bucket) as checkpoints:
        checkpoints.step()
        link.cut_after(random.Random(seed).randrange(10_000_000))
        checkpoints.save()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            eventually(lambda: checkpoints.step() or caught, 60)
        assert link.cuts and "until an upload succeeds" in str(caught[0].message)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*link.upstream))
            assert dlrt.CheckpointManager(tmp_path / "other", weights, mirror=bucket).steps() == []
        link.mend()
    assert torch.equal(dlrt.load(bucket)["w"], weights["w"])


def test_a_download_that_the_client_drops_in_silence_is_an_error_and_no_fallback(
    run, bucket, tmp_path, monkeypatch
):
    with dlrt.CheckpointManager(run, small_state(), mirror=bucket) as checkpoints:
        checkpoints.step()
    mute = tmp_path / "bin" / "aws"
    mute.parent.mkdir()
    mute.write_text(f'#!/bin/sh\n[ "$2" = cp ] || exec {shutil.which("aws")} "$@"\n')
    mute.chmod(0o755)
    monkeypatch.setenv("PATH", f"{mute.parent}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(dlrt.CheckpointError, match=r"did not copy .* connection breaks"):
        dlrt.CheckpointManager(tmp_path / "new", small_state(), mirror=bucket).restore()


def test_of_two_jobs_that_start_together_one_stops(run, bucket, tmp_path, monkeypatch):
    """The second has listed the mirror before the first made its claim."""
    first = dlrt.CheckpointManager(run, small_state(), mirror=bucket)
    first.step()
    blind = tmp_path / "bin" / "aws"
    blind.parent.mkdir()
    blind.write_text(f'#!/bin/sh\n[ "$2" = list-objects-v2 ] || exec {shutil.which("aws")} "$@"\n')
    blind.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{blind.parent}{os.pathsep}{os.environ['PATH']}")
        dlrt.CheckpointManager(tmp_path / "second", small_state(), mirror=bucket).step()
    assert (tmp_path / "second/.generation-2").exists()
    with pytest.raises(dlrt.CheckpointError, match="another job has taken over"), first:
        first.save()


def test_sigterm_to_every_process_does_not_stop_the_last_upload(run, bucket, link):
    script = f"""if 1:
        import dlrt, torch
        state, watcher = dict(w=torch.ones(9)), dlrt.SpotWatcher(grace=120)
        options = dict(mirror={bucket!r}, watcher=watcher)
        with dlrt.CheckpointManager({str(run)!r}, state, **options) as manager:
            manager.step()
            manager.wait()
            print(flush=True)
            while True:
                manager.step()
    """
    words, pipes = [sys.executable, "-c", script], dict(stdout=PIPE, stderr=PIPE)
    with subprocess.Popen(words, **pipes, start_new_session=True) as process:
        process.stdout.readline()
        eventually(
            lambda: status(run) == "preempted" or os.killpg(process.pid, signal.SIGTERM), 100
        )
        errors = process.stderr.read()
    assert b"Warning" not in errors, errors
    assert max(run.glob("step-*")).name + "/manifest.json" in aws("s3", "ls", "--recursive", bucket)


@pytest.mark.parametrize("client", ["s5cmd", "aws"])
def test_stage_brings_a_dataset_once_and_mends_what_is_missing(
    bucket, link, tmp_path, monkeypatch, client
):
    files = {"cats/a b.jpg": b"a" * 70_000, "dogs/-é.jpg": b"b"}
    for name, data in {**{f"set/{k}": v for k, v in files.items()}, "set2/x": b"x"}.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_bytes(data)
    aws("s3", "cp", "--recursive", str(tmp_path / "source"), bucket)
    (tools := tmp_path / "bin").mkdir()
    (tools / client).symlink_to(s3.tool(client))
    monkeypatch.setenv("PATH", str(tools))
    folder = tmp_path / "a $(b)"

    def stage(url=f"{bucket}/set", into=folder):
        code, output, errors = command("stage", url, into, "--json")
        return json.loads(output)["copied_bytes"] if code == 0 else errors

    def found():
        paths = filter(Path.is_file, folder.rglob("[!.]*"))
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    with monkeypatch.context() as patch:
        patch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, 9, 9, 9, *[0] * 5)))
        assert "36.9kB is free" in stage() and not found()
    with ThreadPoolExecutor() as ranks:
        results = ranks.map(stage_dataset, [f"{bucket}/set"] * 2, [folder] * 2)
    assert sorted(each.facts["copied_bytes"] for each in results) == [0, 70_001]
    assert found() == files
    before = link.sent
    assert stage() == 0 and link.sent == before
    os.truncate(folder / "cats/a b.jpg", 5)
    assert stage() == 70_000 and found() == files
    assert "Name another directory" in stage(f"{bucket}/set2")
    for taken in (folder / "dogs/-é.jpg", folder / "dogs/-é.jpg/more"):
        assert "Name a directory" in stage(into=taken) and found() == files
    assert "nothing at" in stage(f"{bucket}/se", tmp_path / "none")
    assert stage(f"{bucket}/set2/x", tmp_path / "one") == 1 and (tmp_path / "one/x").exists()


def test_a_prefix_of_runs_is_listed_and_an_export_there_starts_another_run(run, bucket, tmp_path):
    state = small_state()
    with dlrt.CheckpointManager(run, state, mirror=f"{bucket}/sweep/a") as checkpoints:
        train_and_save(checkpoints, state, 1)
    (found,) = json.loads(command("ls", bucket, "--json")[1])["runs"]
    assert (found["path"], found["status"], found["step"]) == ("sweep/a", None, 1)

    dlrt.restore(restored := small_state(), f"{bucket}/sweep/a")
    assert_same(snapshot(restored), snapshot(state))

    out = f"{bucket}/out/model.safetensors"
    assert command("export", run, out)[0] == 0
    code, _, errors = command("export", run, out)
    assert (code, "--force" in errors) == (2, True)
    model = small_state()["model"]
    with dlrt.CheckpointManager(tmp_path / "b", dict(model=model)) as checkpoints:
        checkpoints.restore(source=out)
    assert_same(model.state_dict(), state["model"].state_dict())
    assert not list(tmp_path.glob("b/**/*.safetensors"))
