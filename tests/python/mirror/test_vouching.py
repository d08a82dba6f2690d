"""A mirror is said to have only what restores, and its troubles cost no local save."""

import os
import shutil

import pytest
import torch

import dlrt
from helpers import assert_same, command, fine_tuning_state, flip, snapshot, train_and_save

pytestmark = pytest.mark.filterwarnings("ignore:cannot (copy to|prune)")


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "efs" / "a"


def manager(run, mirror, state=None, **options):
    state = dict(w=torch.ones(9999)) if state is None else state
    return dlrt.CheckpointManager(run, state, mirror=mirror, mirror_timeout=0.05, **options)


@pytest.mark.parametrize("restores", [True, False])
def test_an_outage_at_the_first_save_costs_no_local_save_and_is_made_up_for(run, mirror, restores):
    with manager(run, mirror) as checkpoints:
        if restores:
            checkpoints.restore()
        mirror.parent.touch()
        checkpoints.save(1).wait()
        with pytest.raises(dlrt.CheckpointError, match="NOT in the mirror"):
            checkpoints.wait()
        mirror.parent.unlink()
    assert manager(run.with_name("new"), mirror).restore() == 1


def test_a_mirror_that_comes_back_with_another_run_is_left_alone(run, mirror, tmp_path):
    with manager(tmp_path / "other", tmp_path / "volume/a") as other:
        other.save(7)
    before = sorted((tmp_path / "volume").rglob("*"))
    mirror.parent.touch()
    with (
        pytest.raises(dlrt.CheckpointError, match="holds a different run"),
        manager(run, mirror) as own,
    ):
        own.save(1).wait()
        (tmp_path / "link").symlink_to(tmp_path / "volume")
        (tmp_path / "link").replace(mirror.parent)
    assert sorted((tmp_path / "volume").rglob("*")) == before


def test_a_volume_that_is_unmounted_is_out_of_reach_and_no_new_run(run, mirror, tmp_path):
    with manager(run, mirror) as checkpoints:
        checkpoints.save(1)
        checkpoints.wait()
        mirror.parent.rename(tmp_path / "volume")
        checkpoints.save(2)
        with pytest.raises(dlrt.CheckpointError, match=r"NOT in the mirror.*mounted"):
            checkpoints.wait()
        with pytest.raises(dlrt.CheckpointError, match="is now empty"):
            manager(run, mirror).restore()
        (tmp_path / "volume").rename(mirror.parent)
    assert manager(tmp_path / "new", mirror).restore() == 2


def test_a_mirror_that_is_lost_for_good_is_filled_again_when_told(run, mirror):
    with manager(run, mirror) as checkpoints:
        checkpoints.save(1)
    shutil.rmtree(mirror)
    next(run.glob(".mirror-*")).unlink()
    with manager(run, mirror) as checkpoints:
        checkpoints.restore()
        checkpoints.step()
    assert command("verify", mirror)[1].endswith("2 good.\n")


@pytest.mark.parametrize("harm", [flip, lambda path: os.truncate(path, 8192), os.unlink])
def test_a_file_that_went_bad_on_the_disk_is_not_vouched_for(run, mirror, harm):
    with manager(run, mirror, keep_last=1) as checkpoints:
        checkpoints.restore()
        mirror.parent.touch()
        saved = checkpoints.save(1)
        saved.wait()
        harm(saved.path / "state.safetensors")
        mirror.parent.unlink()
        with (
            pytest.warns(UserWarning, match="cannot be copied"),
            pytest.raises(dlrt.CheckpointError, match="NOT in the mirror"),
        ):
            checkpoints.wait()
        assert not any(mirror.glob("step-*/manifest.json"))
        checkpoints.save(2)


@pytest.mark.filterwarnings("ignore:.*uploaded again")
@pytest.mark.parametrize("harm", [flip, lambda path: os.truncate(path, 8192)])
def test_a_shared_file_that_is_damaged_in_the_mirror_is_sent_again(run, mirror, harm):
    state = fine_tuning_state()
    for count in (3, 1):
        for blob in mirror.glob("blobs/*"):
            harm(blob)
        with manager(run, mirror, state) as checkpoints:
            checkpoints.restore()
            train_and_save(checkpoints, state, count)
    other = fine_tuning_state(seed=1)
    assert manager(run.with_name("new"), mirror, other).restore() == 4
    assert_same(snapshot(other), snapshot(state))


def test_a_pinned_checkpoint_that_cannot_be_uploaded_is_an_error_until_it_is_unpinned(run, mirror):
    with manager(run, mirror, keep_last=1, keep_every=2) as checkpoints:
        checkpoints.restore()
        mirror.parent.touch()
        saved = checkpoints.save(2)
        checkpoints.save(3).wait()
        flip(saved.path / "state.safetensors")
        mirror.parent.unlink()
        with (
            pytest.warns(UserWarning, match="cannot be copied"),
            pytest.raises(dlrt.CheckpointError, match="step 2 is pinned, but is damaged"),
        ):
            checkpoints.wait()
        assert command("unpin", run, "--step", 2)[0] == 0
        checkpoints.save(5)


def test_a_mirror_that_has_vanished_since_the_last_upload_is_not_vouched_for(run, mirror):
    with pytest.raises(dlrt.CheckpointError, match="NOT in the mirror"):
        checkpoints = manager(run, mirror)
        checkpoints.save(1)
        checkpoints.wait()
        mirror.rename(mirror.with_name("away"))
        checkpoints.close()


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 100)])
def test_an_older_checkpoint_with_a_short_or_missing_file_there_is_sent_again(run, mirror, harm):
    for step in (1, 2):
        for file in mirror.glob("step-*/state.safetensors"):
            harm(file)
        with manager(run, mirror) as checkpoints:
            checkpoints.restore()
            checkpoints.save(step)
    assert command("verify", mirror)[1].endswith("2 good.\n")


def test_with_every_checkpoint_kept_the_mirror_skips_none(run, mirror):
    with manager(run, mirror, keep_last=None) as checkpoints:
        for step in range(30):
            checkpoints.save(step)
    assert len(list(mirror.glob("step-*/manifest.json"))) == 30


def test_a_meters_log_of_any_length_comes_along_to_a_new_disk(run, mirror, tmp_path):
    with manager(run, mirror) as checkpoints:
        checkpoints.save(1)
    with (mirror / "meter.jsonl").open("w") as log:
        log.truncate(129 << 20)
    assert manager(tmp_path / "new", mirror).restore() == 1
    assert (tmp_path / "new/meter.jsonl").stat().st_size == 129 << 20


def test_a_new_disk_goes_back_behind_an_evaluation_that_was_cut_off(run, mirror, tmp_path):
    with pytest.raises(KeyError), manager(run, mirror, every_steps=1, keep_last=1) as checkpoints:
        checkpoints.step()
        checkpoints.step()
        with checkpoints.evaluating():
            checkpoints.wait()
            raise KeyError
    assert manager(tmp_path / "new", mirror).restore() == 1
    assert "no resume point" in command("ls", mirror)[1]


def test_a_download_that_was_cut_off_is_no_other_run(run, mirror, tmp_path):
    with manager(tmp_path / "old", mirror) as checkpoints:
        name = checkpoints.save(1).path.name
    (run / name).mkdir(parents=True)
    (run / name / ".partial").touch()
    assert manager(run, mirror).restore() == 1
