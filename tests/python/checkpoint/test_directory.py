"""What a run keeps, what it deletes, and who may write to it."""

import json
import math
import os
import random
import shutil

import pytest
import torch

import dlrt
from helpers import python, restore, save, small_state, status


def test_the_latest_commit_survives_whatever_the_steps_and_mtimes(run):
    seen = {"step": 0}
    with dlrt.CheckpointManager(run, dict(seen=seen)) as checkpoints:
        for step in (8, 9, 10, 11):
            checkpoints.save(step).wait()
            for path in run.glob("step-*"):
                os.utime(path, (0, random.randrange(10**9)))
        assert checkpoints.steps() == [9, 10, 11]
        for step in (100, 200, 700):
            checkpoints.save(step)
    with dlrt.CheckpointManager(run, dict(seen=seen), every_steps=100) as checkpoints:
        checkpoints.restore(100)
        while checkpoints.current_step < 200:
            seen["step"] = checkpoints.current_step + 1
            checkpoints.step()
    assert checkpoints.steps() == [100, 200, 700]
    seen["step"] = None
    assert restore(run, dict(seen=seen)) == seen["step"] == 200


def test_milestones_and_the_best_are_kept_across_jobs(run):
    options = dict(keep_last=1, keep_every=4, keep_best=dlrt.Best("accuracy", "max", k=2))
    for accuracies in ([0.1, 0.9, math.nan], [0.2, torch.tensor(0.75), 0.3, 0.4]):
        with dlrt.CheckpointManager(run, {}, **options) as checkpoints:
            checkpoints.restore()
            for accuracy in accuracies:
                checkpoints.step()
                saved = checkpoints.save()
                saved.record(accuracy=accuracy)
                saved.record(loss=math.inf)
    assert checkpoints.steps() == [2, 4, 5, 7]
    assert checkpoints.restore("best") == 2
    metrics = json.loads((run / f"{saved.path.name}.metrics.json").read_text())
    assert metrics == {"accuracy": 0.4, "loss": "inf"}
    assert len(list(run.glob("*.metrics.json"))) == len(list(run.glob("step-*/manifest.json")))


def test_a_misspelt_metric_is_warned_of(run):
    manager = dlrt.CheckpointManager(run, {}, keep_best=dlrt.Best("accuracy"))
    with pytest.warns(UserWarning, match='ranks by "accuracy"'), manager:
        manager.save(1).record(acc=0.5)
        manager.save(2)


def test_the_last_finite_checkpoint_is_never_pruned(run):
    state = small_state()
    state["model"].register_buffer("mask", torch.tensor([0, -math.inf]))
    manager = dlrt.CheckpointManager(run, state, keep_last=1)
    with pytest.warns(UserWarning, match="model/1.running_var") as warned, manager:
        manager.save(1)
        state["model"][1].running_var[0] = math.nan
        for step in (2, 3, 4):
            manager.save(step)
    assert len(warned) == 1
    later = dlrt.CheckpointManager(run, state, keep_last=1)
    with pytest.warns(UserWarning, match="NaN"), later:
        later.restore()
        later.save(5)
    assert later.steps() == [1, 5]


def test_a_second_job_stops_the_first_which_then_touches_nothing(run):
    first = dlrt.CheckpointManager(run, small_state(), keep_last=1)
    first.save(1).wait()
    assert restore(run, small_state()) == 1  # A reader disturbs nobody.
    first.save(2).wait()

    with dlrt.CheckpointManager(run, small_state()) as second:
        second.restore()
        second.save(3)
    before = sorted(run.iterdir())
    with pytest.raises(dlrt.CheckpointError, match="another job has taken over"), first:
        first.save(4)
    assert sorted(run.iterdir()) == before
    assert (second.steps(), status(run)) == ([2, 3], "finished")


def test_saving_over_a_run_without_restoring_is_refused(run):
    save(run, {})
    for write in (dlrt.CheckpointManager.save, dlrt.CheckpointManager.step):
        with pytest.raises(dlrt.CheckpointError, match=r"Call restore\(\)"):
            write(dlrt.CheckpointManager(run, {}))


def test_pruning_deletes_only_what_dlrt_made(run, tmp_path):
    first = save(run, small_state())
    (first / "export.safetensors").write_text("mine")
    (run / "step-notes.txt").write_text("mine")
    elsewhere = shutil.copytree(first, tmp_path / "elsewhere")
    (run / "step-00000000.1.0").symlink_to(elsewhere)
    with dlrt.CheckpointManager(run, small_state(), keep_last=1) as checkpoints:
        checkpoints.restore()
        checkpoints.save(2)
    assert checkpoints.steps() == [0, 2]
    assert [path.name for path in (run / f"{first.name}.pruned").iterdir()] == [
        "export.safetensors"
    ]
    assert (run / "step-notes.txt").exists() and (elsewhere / "model.safetensors").exists()


def test_a_disk_that_takes_no_more_fails_the_next_call_and_leaks_nothing(run):
    result = python(
        """
        import os, resource, sys, torch, dlrt
        data = {"x": torch.zeros(2**18)}
        checkpoints = dlrt.CheckpointManager(sys.argv[1], dict(data=data), keep_last=1)
        checkpoints.save(1)
        checkpoints.wait()
        descriptors = os.listdir("/proc/self/fd")
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, resource.RLIM_INFINITY))
        for _ in range(20):
            checkpoints.save(2)
            try:
                while True:
                    checkpoints.step()
            except dlrt.CheckpointError as error:
                message = error
        checkpoints.wait()
        print(message, checkpoints.restore(), os.listdir("/proc/self/fd") == descriptors)
        """,
        run,
    )
    assert str(run) in result.stdout and "needs 105" in result.stdout, result.stderr
    assert result.stdout.endswith(" 1 True\n")


def test_a_save_in_flight_is_finished_when_a_script_just_ends(run):
    result = python(
        """
        import warnings; warnings.filterwarnings("ignore", ".* use of fork")
        import os, sys, torch, dlrt
        state = dict(x=torch.ones(2**24))
        checkpoints = dlrt.CheckpointManager(sys.argv[1], state, watcher=dlrt.SpotWatcher())
        checkpoints.save(7)
        if os.fork():  # The child, which has none of the threads, must be able to exit too.
            assert os.wait()[1] == 0
        """,
        run,
    )
    assert (result.returncode, result.stderr) == (
        0,
        f"dlrt: saved step 7 in {run}/step-00000007.1.1\n",
    )
    assert restore(run, dict(x=torch.zeros(2**24))) == 7


def test_a_file_in_place_of_the_directory_is_named(run):
    run.write_text("")
    with pytest.raises(dlrt.CheckpointError, match=f"{run}: Not a directory"):
        restore(run, {})


@pytest.mark.parametrize(
    "options",
    [
        dict(every_steps=0),
        dict(every_steps=1.5),
        dict(every_seconds=math.nan),
        dict(every_seconds="10"),
        dict(max_steps=2**64),
        dict(keep_last=0),
        dict(keep_best="loss"),
        dict(overlap="all"),
        dict(staging_bytes=1),
        dict(watcher=True),
    ],
    ids=str,
)
def test_a_bad_option_is_named(run, options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} must"):
        dlrt.CheckpointManager(run, {}, **options)


def test_a_url_is_not_taken_for_a_local_path():
    with pytest.raises(ValueError, match="unsupported URL scheme"):
        dlrt.CheckpointManager("gs://bucket/run", {})
