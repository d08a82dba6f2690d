import json
import os
import random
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
    s3.put(damaged, (local / saved.path.name / "optimizer.safetensors").read_bytes())
    code, output, _ = command("verify", bucket)
    assert code == 1 and damaged in output and "1 good, 1 damaged" in output


def test_missing_access_shows_at_the_start_with_its_remedy(run, bucket, link, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")

    def manager(place=bucket):
        return dlrt.CheckpointManager(run, small_state(), mirror=place)

    with pytest.raises(dlrt.CheckpointError, match=r"cannot list s3://absent/a.*or create it"):
        manager("s3://absent/a").restore()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    with pytest.raises(dlrt.CheckpointError, match=r"cannot write to the mirror.*s3:PutObject"):
        manager().step()
    link.cut_after(0)
    with pytest.raises(dlrt.CheckpointError, match="cannot list"):
        manager().restore()
    link.mend()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(dlrt.CheckpointError, match="no AWS credentials"):
        manager().restore()
    monkeypatch.setenv("DLRT_PYTHON", "/absent/python")
    with pytest.raises(dlrt.CheckpointError, match="Set DLRT_PYTHON"):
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


def test_a_download_that_is_cut_is_an_error_and_no_fallback(
    run, bucket, link, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with dlrt.CheckpointManager(run, small_state(), mirror=bucket) as checkpoints:
        checkpoints.step()
    link.script = lambda head: s3.RESET if "model.safetensors" in head else None
    with pytest.raises(dlrt.CheckpointError, match=r"cannot read .*Check the network"):
        dlrt.CheckpointManager(tmp_path / "new", small_state(), mirror=bucket).restore()


def test_of_two_jobs_that_start_together_one_stops(run, bucket, link, tmp_path):
    """The second has listed the mirror before the first made its claim."""
    first = dlrt.CheckpointManager(run, small_state(), mirror=bucket)
    first.step()
    nothing = s3.response(200, "<ListBucketResult></ListBucketResult>")
    link.script = lambda head: nothing if "list-type" in head else None
    dlrt.CheckpointManager(tmp_path / "second", small_state(), mirror=bucket).step()
    link.mend()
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
    assert max(run.glob("step-*")).name + "/manifest.json" in s3.keys(bucket)


def test_stage_brings_a_dataset_once_and_then_what_is_missing_new_or_changed(
    bucket, link, tmp_path, monkeypatch
):
    files = {"cats/a b.jpg": b"a" * 70_000, "dogs/-é.jpg": b"b", "empty": b""}
    for name, data in {**{f"set/{k}": v for k, v in files.items()}, "set2/x": b"x"}.items():
        s3.put(f"{bucket}/{name}", data)
    monkeypatch.setenv("PATH", "")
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
    assert stage() == 0
    for name, data in {"dogs/-é.jpg": b"c", "new": b"de"}.items():
        s3.put(f"{bucket}/set/{name}", data)
        files[name] = data
    assert stage() == 3 and found() == files
    sizes = {name: len(data) for name, data in files.items()}
    (folder / ".dlrt-stage").write_text(json.dumps(dict(url=f"{bucket}/set", sizes=sizes)))
    assert stage() == 0, "a folder that an earlier release staged was fetched again"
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
