"""Which run a place holds, which checkpoints follow which, and what stays pinned."""

import json
import os
import shutil

import pytest
import torch

import dlrt
from helpers import ROOT, command, flip, restore, save, status


def job(run, steps, state=None, *, start=None, again=False, branch="a", **options):
    """Returns the step that it started from, and its manager."""
    state = dict(notes={}) if state is None else state
    with dlrt.CheckpointManager(run, state, **dict(every_steps=1) | options) as checkpoints:
        first = checkpoints.restore(start, again=again)
        for _ in range(steps):
            state["notes"]["branch"] = branch
            checkpoints.step()
    return first, checkpoints


def steps_in(place):
    return sorted(int(path.parent.name[5:13]) for path in place.glob("step-*/manifest.json"))


def test_a_run_has_one_id_in_every_place_and_job(run, tmp_path):
    mirror = tmp_path / "mirror"
    assert job(run, 0)[1].run_id is None
    run_id = job(run, 1, mirror=mirror)[1].run_id
    assert job(tmp_path / "new", 1, mirror=mirror)[1].run_id == run_id
    for place in (run, mirror):
        assert json.loads(command("ls", place, "--json")[1])["run_id"] == run_id
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert job(copy, 1)[1].run_id == run_id != job(tmp_path / "other", 1)[1].run_id


def test_another_runs_mirror_or_checkpoint_is_refused_and_nothing_is_touched(run, tmp_path):
    mirror = tmp_path / "mirror"
    job(run, 2)
    job(tmp_path / "other", 9, mirror=mirror)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(dlrt.CheckpointError, match="hold different runs"):
        job(run, 5, mirror=mirror)
    assert sorted(tmp_path.rglob("*")) == before
    shutil.copytree(mirror / "step-00000009.1.9", run / "step-00000009.1.9")
    with pytest.raises(dlrt.CheckpointError, match="saved by another run"):
        job(run, 5)


@pytest.mark.parametrize("shares_disk", [True, False])
def test_a_job_whose_first_step_comes_after_anothers_saves_is_refused(run, tmp_path, shares_disk):
    options = dict(mirror=tmp_path / "mirror")
    job(run, 1, **options)
    late = dlrt.CheckpointManager(run if shares_disk else tmp_path / "b", dict(notes={}), **options)
    late.restore()
    job(run, 5, **options)
    with pytest.raises(dlrt.CheckpointError, match="another job has saved step 6"):
        late.step()


@pytest.mark.parametrize("how", [{}, dict(step=1), dict(only="notes")], ids=str)
def test_a_job_that_only_evaluates_disturbs_no_trainer_and_finishes_nothing(run, tmp_path, how):
    options = dict(mirror=tmp_path / "mirror", every_steps=1)
    with dlrt.CheckpointManager(run, dict(notes={}), **options) as trainer:
        trainer.save(1).record(loss=0.5)
        trainer.wait()
        with dlrt.CheckpointManager(run, dict(notes={}), **options) as other:
            other.restore(**how)
            with other.evaluating() as saved:
                saved.record(accuracy=0.25)
        assert status(run) == "running"
        trainer.step()
    for place in (run, options["mirror"]):
        metrics = json.loads((place / f"{saved.path.name}.metrics.json").read_text())
        assert metrics == {"loss": 0.5, "accuracy": 0.25}


def test_of_two_branches_the_one_that_got_further_is_resumed_and_neither_is_pruned(run, tmp_path):
    mirror = tmp_path / "mirror"
    job(run, 1, mirror=mirror)
    job(tmp_path / "b", 20, mirror=mirror)
    for _ in range(3):
        job(run, 1, keep_last=1)
    assert job(run, 4, mirror=mirror, keep_last=1)[0] == 21
    assert steps_in(run) == [4, 25]


def test_a_rollback_happens_once_even_when_its_step_is_gone(run):
    job(run, 8, keep_last=None)
    assert [job(run, 5, start=4)[0] for _ in range(3)] == [4, 9, 14]
    assert steps_in(run) == [17, 18, 19]
    assert [job(run, 2, start=18, again=True, keep_last=9)[0] for _ in range(2)] == [18, 18]
    assert job(run, 0, start=4)[0] == 20


def test_a_rollback_that_cannot_be_told_from_a_look_back_is_not_repeated_in_silence(run):
    state = dict(notes={})
    with dlrt.CheckpointManager(run, state, keep_best=dlrt.Best("loss")) as checkpoints:
        checkpoints.save(1).record(loss=0.0)
        checkpoints.save(2)
    options = dict(start="best", keep_best=dlrt.Best("loss"))
    assert job(run, 3, **options)[0] == job(run, 0, **options)[0] == 1
    with pytest.raises(dlrt.CheckpointError, match="rolled back to its best step before"):
        job(run, 3, **options)
    assert job(run, 0)[0] == 4


@pytest.mark.parametrize("file", ["rank-0.safetensors", "manifest.json"])
@pytest.mark.parametrize("loses_disk", [False, True])
def test_a_fallback_never_lands_on_a_branch_that_was_rolled_back(run, tmp_path, file, loses_disk):
    options = dict(mirror=tmp_path / "mirror", keep_last=5)
    job(run, 3, **options)
    job(run, 1, start=1, branch="b", **options)
    for place in (run, options["mirror"]):
        flip(place / "step-00000002.2.1" / file, -9)
    if loses_disk:
        shutil.rmtree(run)
    with pytest.warns(UserWarning, match="skipped a damaged checkpoint"):
        assert job(run, 0, **options)[0] == 1


@pytest.mark.parametrize("loses_disk", [False, True])
def test_pins_outlast_forgotten_options_until_a_command_takes_them_off(run, tmp_path, loses_disk):
    mirror = tmp_path / "mirror"
    options = dict(mirror=mirror, keep_last=1, every_steps=3)
    with dlrt.CheckpointManager(
        run, dict(notes={}), keep_every=4, keep_best=dlrt.Best("val_acc"), **options
    ) as checkpoints:
        for step in range(1, 10):
            checkpoints.step()
            if step in (2, 5):
                checkpoints.save().record(val_acc=1 / step)
    assert command("pin", run, "--step", 9)[0] == 0
    if loses_disk:
        shutil.rmtree(run)
    assert job(run, 6, **options)[1].steps() == [2, 4, 8, 9, 15] == steps_in(mirror)
    assert command("ls", run)[1].count("pinned") == 4

    for step in (2, 4):
        assert command("unpin", run, "--step", step)[0] == 0
    assert command("unpin", mirror / "step-00000009.1.7")[0] == 0
    job(run, 1, **options)
    assert steps_in(mirror) == ([8, 16] if loses_disk else [8, 9, 16])


def test_a_pin_needs_one_checkpoint_that_is_there(run):
    job(run, 1)
    for words, message in [((), "--step"), (("--step", 5), "It has steps [1]")]:
        code, _, errors = command("pin", run, *words)
        assert code == 2 and message in errors


def test_the_last_copy_of_an_entry_that_the_state_has_dropped_is_kept(run, tmp_path):
    options = dict(mirror=tmp_path / "mirror", keep_last=1)
    job(run, 2, dict(notes={}, ema=torch.ones(2)), **options)
    job(run, 5, **options)
    assert steps_in(run) == steps_in(options["mirror"]) == [2, 7]


@pytest.mark.parametrize(
    ("metric", "mode"),
    [
        *((name, "min") for name in ("loss", "val/loss", "valLoss", "top1_err", "PPL", "eval_wer")),
        *((name, "max") for name in ("accuracy", "acc1", "val_f1", "mAP", "mIoU", "rougeL")),
        *((name, None) for name in ("score", "top1", "neg_loss", "loss_acc", "glossary", "")),
    ],
)
def test_best_takes_its_direction_only_from_a_name_that_tells_it(metric, mode):
    if mode is None:
        with pytest.raises(ValueError, match="lower or higher"):
            dlrt.Best(metric)
    else:
        assert dlrt.Best(metric).mode == mode


@pytest.mark.parametrize("name", ["last.pt", "model_best.pth.tar", "checkpoint-5/optimizer.bin"])
def test_a_folder_of_torchs_checkpoints_is_taken_over_only_by_a_save(run, name):
    (run / name).parent.mkdir(parents=True)
    torch.save({"epoch": 40}, run / name)
    with dlrt.CheckpointManager(run, {}) as checkpoints:
        with pytest.warns(UserWarning, match="is not a checkpoint of this run"):
            assert checkpoints.restore() == 0
        for start in (checkpoints.step, checkpoints.evaluating().__enter__):
            with pytest.raises(dlrt.CheckpointError, match=name):
                start()
        checkpoints.save(40)
        checkpoints.step()
    assert restore(run, {}) == 41


def test_other_files_in_a_new_runs_folder_are_no_obstacle(run):
    run.mkdir()
    (run / "train.bin").write_bytes(os.urandom(999))
    shutil.make_archive(str(run / "code"), "zip", ROOT / "cmake")
    assert job(run, 1)[0] == 0


@pytest.mark.filterwarnings("ignore:(?s).*different set-up")
def test_a_stored_run_with_no_id_gets_one_and_goes_on(run, tmp_path):
    mirror = shutil.copytree(ROOT / "tests/formats/mirror", tmp_path / "mirror")
    state = dict(x=dict(frozen=torch.ones(2**18), trained=torch.zeros(3)))
    for step in (3, 5):
        with dlrt.CheckpointManager(run, state, mirror=mirror, keep_last=1) as checkpoints:
            assert checkpoints.restore() == step
            checkpoints.save(step + 2)
    assert steps_in(mirror) == steps_in(run) == [7] and len(checkpoints.run_id) == 32
    assert command("verify", mirror)[0] == 0


def test_a_stored_mirror_with_no_id_is_still_not_taken_for_this_runs(run, tmp_path):
    mirror = shutil.copytree(ROOT / "tests/formats/mirror", tmp_path / "mirror")
    save(run, {})
    with pytest.raises(dlrt.CheckpointError, match="hold different runs"):
        job(run, 1, mirror=mirror)


@pytest.mark.filterwarnings("ignore:(?s).*different set-up")
def test_a_stored_run_with_a_lineage_notes_and_pins_resumes_as_it_was_left(tmp_path):
    run = shutil.copytree(ROOT / "tests/formats/lineage", tmp_path / "run")
    notes = dict(best=torch.tensor(9.0), losses=[])
    with dlrt.CheckpointManager(run, dict(notes=notes), keep_last=1) as checkpoints:
        assert checkpoints.restore(2) == 4
        assert (notes["losses"], notes["best"].item()) == ([0.5], 0.5)
        checkpoints.step()
    assert checkpoints.steps() == [1, 3, 5]
