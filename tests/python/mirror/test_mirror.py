import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch

import dlrt
from helpers import (
    ROOT,
    assert_same,
    command,
    eventually,
    fine_tuning_state,
    flip,
    small_state,
    snapshot,
    status,
    train,
    train_and_save,
)
from launching import on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "efs" / "a"


def steps_in(place):
    return sorted(int(path.parent.name[5:13]) for path in place.glob("step-*/manifest.json"))


def job(run, mirror, count, **options):
    """Resumes and saves `count` more steps. Returns its first step and its last state."""
    state = fine_tuning_state()
    with dlrt.CheckpointManager(run, state, mirror=mirror, **options) as checkpoints:
        start = checkpoints.restore()
        if count:
            train_and_save(checkpoints, state, count)
    return start, snapshot(state)


def test_an_empty_disk_resumes_from_the_mirror_and_sends_no_frozen_weights_again(
    run, mirror, tmp_path
):
    job(run, mirror, 4, keep_last=2)
    (blob,) = (mirror / "blobs").iterdir()
    sent = blob.stat().st_mtime_ns
    shutil.rmtree(run)
    start, resumed = job(run, mirror, 3, keep_last=2)
    assert start == 4 and steps_in(mirror) == steps_in(run) == [6, 7]
    assert [path.stat().st_mtime_ns for path in (mirror / "blobs").iterdir()] == [sent]
    assert_same(resumed, job(tmp_path / "straight", None, 7)[1])


def test_a_stored_mirror_with_a_shared_file_still_restores(run):
    state = {"x": dict(frozen=torch.ones(2**18), trained=torch.zeros(3))}
    manager = dlrt.CheckpointManager(
        run, state, mirror=ROOT / "tests/formats/mirror", keep_best=dlrt.Best("loss")
    )
    assert manager.restore("best", only="x") == 3
    assert not state["x"]["frozen"].any() and state["x"]["trained"].tolist() == [3, 3, 3]


def test_the_newest_wins_wherever_it_lies_and_the_mirror_then_gets_it(run, mirror, tmp_path):
    job(run, mirror, 1)
    job(tmp_path / "elsewhere", mirror, 1)
    assert job(run, mirror, 0)[0] == 2
    job(run, None, 1)
    with dlrt.CheckpointManager(run, fine_tuning_state(), mirror=mirror) as checkpoints:
        assert checkpoints.restore() == 3 and steps_in(mirror) == [1, 2]
        checkpoints.step()
        checkpoints.wait()
        assert steps_in(mirror) == [1, 2, 3]


def test_a_run_that_ended_before_its_upload_is_uploaded_by_running_it_again(run, mirror):
    job(run, None, 2)
    job(run, mirror, 0, max_steps=2)
    assert steps_in(mirror) == [1, 2] and status(run) == "finished"


def test_retention_in_the_mirror_spans_jobs_and_spares_what_dlrt_did_not_make(tmp_path, mirror):
    losses = [0.9, 0.2, 0.8, 0.7, 0.6, 0.5, 0.4]
    options = dict(mirror=mirror, keep_last=1, keep_every=4, keep_best=dlrt.Best("loss"))
    mine = [mirror / "notes.txt", mirror / "blobs/mine.safetensors"]
    for step, loss in enumerate(losses, 1):
        state = small_state()
        with dlrt.CheckpointManager(tmp_path / str(step), state, **options) as checkpoints:
            checkpoints.restore()
            saved = train_and_save(checkpoints, state, 1)
            saved.record(loss=loss)
        if step == 3:
            mine.append(mirror / saved.path.name / "export.safetensors")
            for path in mine:
                path.parent.mkdir(exist_ok=True)
                path.write_text("mine")
    assert steps_in(mirror) == [2, 4, 7] and len(list(mirror.glob("*.metrics.json"))) == 3
    assert all(path.exists() for path in mine)
    assert len(list(mine[-1].parent.iterdir())) == 1
    with dlrt.CheckpointManager(tmp_path / "new", small_state(), **options) as checkpoints:
        assert checkpoints.steps() == [2, 4, 7]
        assert (checkpoints.restore("best"), checkpoints.restore(4)) == (2, 4)


def test_a_shared_file_goes_from_the_mirror_with_the_last_checkpoint_that_lists_it(run, mirror):
    state = fine_tuning_state()
    with dlrt.CheckpointManager(run, state, mirror=mirror, keep_last=2) as checkpoints:
        train_and_save(checkpoints, state, 3)
        state["model"].requires_grad_(True)
        train_and_save(checkpoints, state, 1)
    assert command("verify", mirror)[1].endswith("2 good.\n") and any(mirror.glob("blobs/*"))
    with dlrt.CheckpointManager(run, state, mirror=mirror, keep_last=2) as checkpoints:
        checkpoints.restore()
        train_and_save(checkpoints, state, 1)
    assert not any(mirror.glob("blobs/*"))


def test_a_shared_file_that_is_deleted_from_the_mirror_is_sent_again(run, mirror):
    state = fine_tuning_state()
    with dlrt.CheckpointManager(run, state, mirror=mirror) as checkpoints:
        train_and_save(checkpoints, state, 3)
        shutil.rmtree(mirror / "blobs")
        train_and_save(checkpoints, state, 1)
    assert command("verify", mirror)[0] == 0


def test_damage_in_both_places_is_made_good_from_whichever_has_each_file(run, mirror):
    _, expected = job(run, mirror, 3)
    name = max(run.glob("step-*")).name
    for path in [run / name / "manifest.json", *(run / name).glob("*.shared-*")]:
        flip(path)
    flip(mirror / name / "optimizer.safetensors")
    with pytest.warns(UserWarning, match="(?s)replaced damaged files.*manifest.json.*shared"):
        start, state = job(run, mirror, 0)
    assert start == 3
    assert_same(state, expected)


def test_damage_to_the_only_copy_falls_back_and_with_none_good_is_an_error(run, mirror):
    job(run, mirror, 2)
    shutil.rmtree(run)
    older, newer = sorted(mirror.glob("step-*"))
    flip(newer / "optimizer.safetensors")
    with pytest.warns(UserWarning, match=f"skipped a damaged checkpoint: {newer}/optimizer"):
        assert job(run, mirror, 0)[0] == 1
    shutil.rmtree(run)
    (older / "model.safetensors").unlink()
    with pytest.raises(
        dlrt.CheckpointError, match="every checkpoint that could be restored is damaged"
    ):
        job(run, mirror, 0)


@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to("unmounted")])
def test_a_mirror_that_cannot_be_listed_is_never_a_fresh_start(run, mirror, make):
    make(mirror.parent)
    with pytest.raises(dlrt.CheckpointError, match=f"cannot list {mirror}"):
        job(run, mirror, 0)


def test_a_mirror_with_checkpoints_is_not_written_over_without_a_restore(run, mirror, tmp_path):
    job(run, mirror, 1)
    with pytest.raises(dlrt.CheckpointError, match=f"{mirror} already holds checkpoints"):
        dlrt.CheckpointManager(tmp_path / "new", small_state(), mirror=mirror).step()


def test_an_outage_is_warned_of_once_and_a_wait_says_what_is_missing(run, mirror):
    job(run, mirror, 1)  # Apart, since pruning outlasts a wait() and would meet the outage too.
    state = fine_tuning_state()
    with dlrt.CheckpointManager(run, state, mirror=mirror, mirror_timeout=0.2) as checkpoints:
        checkpoints.restore()
        checkpoints.step()
        checkpoints.wait()
        way_back = mirror.with_name("link")
        way_back.symlink_to(mirror.rename(mirror.with_name("away")))
        mirror.touch()
        with (
            pytest.warns(UserWarning, match="Steps after 1 exist only on the local") as caught,
            pytest.raises(
                dlrt.CheckpointError, match=r"step 3 is in .*NOT in the mirror.*was step 1"
            ),
        ):
            train_and_save(checkpoints, state, 1)
        assert len(caught) == 1
        way_back.replace(mirror)
        eventually(lambda: 3 in steps_in(mirror))
        checkpoints.wait()


def test_an_old_instance_stops_at_its_next_upload_and_leaves_its_successors_work(
    run, mirror, tmp_path
):
    state = fine_tuning_state()
    old = dlrt.CheckpointManager(run, state, mirror=mirror, keep_last=1)
    train_and_save(old, state, 3)
    _, expected = job(tmp_path / "successor", mirror, 1)
    for attempt in (lambda: train_and_save(old, state, 9), old.step, old.close):
        with pytest.raises(dlrt.CheckpointError, match=f"another job has taken over {mirror}"):
            attempt()
    assert steps_in(mirror) == [3, 4]
    assert_same(job(tmp_path / "third", mirror, 0)[1], expected)


def test_a_notice_in_an_evaluation_raises_once_the_mirror_has_its_save(run, mirror, watcher):
    state = small_state()
    manager = dlrt.CheckpointManager(run, state, mirror=mirror, watcher=watcher)
    with pytest.raises(dlrt.Preempted, match=f"and in {mirror}"), manager:
        train(state)
        manager.step()
        with manager.evaluating():
            watcher.trigger()
            try:
                manager.poll()
            finally:
                assert steps_in(mirror) == [1]


def test_metrics_that_are_recorded_after_closing_reach_the_mirror(run, mirror):
    with dlrt.CheckpointManager(run, small_state(), mirror=mirror) as checkpoints:
        saved = checkpoints.save(1)
    saved.record(loss=0.5)
    assert json.loads((mirror / f"{saved.path.name}.metrics.json").read_text()) == {"loss": 0.5}


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("gs://bucket/a", "unsupported URL scheme"),
        ("s3://", "has no valid bucket name"),
        ("s3:///a", "has no valid bucket name"),
        ("s3://a b/c", "has no valid bucket name"),
        ("s3://bucket/a//b", 'has "//" in it'),
        ("s3://bucket/../b", 'has "/../" in it'),
        ("s3://bucket/" + "a" * 701, "700 bytes"),
        (Path("s3://bucket/a"), "lost a slash"),
        ("", "empty path"),
        ("run/../run/", "own directory"),
    ],
)
def test_a_bad_mirror_is_refused_at_once(tmp_path, monkeypatch, place, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        dlrt.CheckpointManager("run", small_state(), mirror=place)
    assert not any(tmp_path.iterdir())


def sharded_job(root, mirror, count, nodes):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    warnings.filterwarnings("ignore", "(?s).*different set-up")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = fully_shard(fine_tuning_state()["model"], mesh=init_device_mesh("cpu", (size,)))
    state = dict(model=model, optimizer=torch.optim.AdamW(model.parameters()))
    with dlrt.CheckpointManager(root / nodes[rank], state, mirror=mirror, keep_last=1) as manager:
        manager.restore()
        if count:
            train_and_save(manager, state, count)
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


def test_nodes_fetch_only_their_own_shards_and_may_swap_places_or_change_in_number(
    tmp_path, mirror
):
    on_ranks(2, sharded_job, tmp_path, mirror, 3, "ab")
    blobs = sorted(mirror.glob("blobs/*"))
    assert len(blobs) == 2 and status(tmp_path / "b") == "finished"
    assert "here (part), mirror" in command("ls", tmp_path / "b")[1]
    assert "partial" in command("verify", tmp_path / "b")[1]

    resumed, _ = on_ranks(2, sharded_job, tmp_path, mirror, 1, "ca")
    assert sorted(mirror.glob("blobs/*")) == blobs and steps_in(tmp_path / "a") == [4]
    assert_same(dlrt.load(mirror)["model"], resumed)
    assert_same(on_ranks(2, sharded_job, tmp_path, mirror, 0, "de")[0], resumed)
    assert not any(tmp_path.glob("d/*/rank-1.*safetensors"))
    assert_same(on_ranks(3, sharded_job, tmp_path, mirror, 0, "ffg")[0], resumed)


def mirror_of_its_own(root):
    dlrt.init(timeout=2)
    node = root / str(torch.distributed.get_rank())
    with pytest.raises(dlrt.CheckpointError, match="the ranks do not share"):
        dlrt.CheckpointManager(node / "run", small_state(), mirror=node / "mirror").step()


def test_a_mirror_that_the_nodes_do_not_share_is_an_error_at_the_first_step(tmp_path):
    on_ranks(2, mirror_of_its_own, tmp_path, init=False)


def test_a_mirror_that_now_holds_another_run_is_not_read_for_a_directory(tmp_path):
    def train(folder):
        with dlrt.CheckpointManager(tmp_path / folder, small_state(), mirror=tmp_path / "m") as job:
            job.save(job.restore() + 1).record(loss=1)

    train("a")
    train("b")
    shutil.rmtree(tmp_path / "m")
    train("c")
    with pytest.raises(dlrt.CheckpointError, match="has only a part of its run"):
        dlrt.load(tmp_path / "b", dlrt.Best("loss"))
