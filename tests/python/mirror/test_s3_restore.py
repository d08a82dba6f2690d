"""A restore from S3 reads by range into memory, and no byte comes twice to one node."""

import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dlrt
import s3
from helpers import command, eventually, fine_tuning_state, flip, train_and_save
from launching import on_ranks

pytestmark = pytest.mark.slow

FLOATS = 2**22
BYTES = 4 * FLOATS


def counting():
    return torch.arange(FLOATS, dtype=torch.float32)


@pytest.fixture
def saved(run, bucket):
    with dlrt.CheckpointManager(run, dict(w=dict(x=counting())), mirror=bucket) as checkpoints:
        checkpoints.step()
    return bucket


def on_new_disk(tmp_path, bucket, **options):
    state = dict(w=dict(x=torch.zeros(FLOATS)))
    return dlrt.CheckpointManager(tmp_path / "new", state, mirror=bucket, **options), state["w"]


def tensor_files(folder):
    return sorted(folder.glob("step-*/*.safetensors"))


def test_tensors_pass_the_disk_by_and_come_once(saved, link, tmp_path):
    before = link.received
    checkpoints, state = on_new_disk(tmp_path, saved)
    with checkpoints:
        assert checkpoints.restore() == 1 and torch.equal(state["x"], counting())
        assert tensor_files(tmp_path / "new") == []
        checkpoints.step()
    assert BYTES < link.received - before < 1.1 * BYTES
    assert torch.equal(dlrt.load(tmp_path / "new", step=1)["w"]["x"], counting())


@pytest.mark.parametrize("trains", [True, False])
def test_the_local_directory_gives_a_best_checkpoint_that_only_the_mirror_has(
    trains, run, bucket, tmp_path
):
    options = dict(mirror=bucket, keep_last=1, keep_best=dlrt.Best("loss"))
    state = dict(w=torch.zeros(1))
    for folder, steps in ((run, (1, 2)), (tmp_path / "new", (3, 4) if trains else ())):
        with dlrt.CheckpointManager(folder, state, **options) as checkpoints:
            checkpoints.restore()
            for step in steps:
                state["w"] += 1
                checkpoints.save(step).record(loss=step)
    assert dlrt.load(tmp_path / "new", dlrt.Best("loss"))["w"].item() == 1
    assert "loss=1" in command("ls", tmp_path / "new")[1]


def test_a_callback_that_is_run_again_finds_its_checkpoint_on_the_disk(run, bucket, tmp_path):
    def die(saved):
        raise InterruptedError

    def read(saved):
        saved.wait()
        found.extend(saved.path.glob("*.safetensors"))

    with (
        pytest.raises(InterruptedError),
        dlrt.CheckpointManager(run, dict(w=dict(x=counting())), mirror=bucket) as first,
    ):
        first.every(1, die)
        first.step()
    found, (checkpoints, _) = [], on_new_disk(tmp_path, bucket)
    with checkpoints:
        checkpoints.every(1, read)
        checkpoints.restore()
        assert "state.safetensors" in [path.name for path in found]


@pytest.mark.parametrize("end", ["wait", "close"])
def test_a_job_with_nothing_left_to_train_leaves_its_checkpoint_on_the_disk(end, saved, tmp_path):
    checkpoints, _ = on_new_disk(tmp_path, saved)
    with checkpoints:
        checkpoints.restore()
        getattr(checkpoints, end)()
        assert torch.equal(dlrt.load(tmp_path / "new")["w"]["x"], counting())
    assert not list(tmp_path.glob("new/*/.partial"))


def test_a_restored_checkpoint_that_stays_the_best_is_ranked_in_both_places(saved, tmp_path):
    checkpoints, state = on_new_disk(tmp_path, saved, keep_last=1, keep_best=dlrt.Best("loss"))
    with checkpoints:
        checkpoints.restore()
        with checkpoints.evaluating() as restored:
            restored.record(loss=1)
        assert restored.path.name.startswith("step-00000001.1.")
        state["x"] += 1
        checkpoints.save(2).record(loss=2)
    assert torch.equal(dlrt.load(saved, step=1)["w"]["x"], counting())
    assert not list(tmp_path.glob("new/*/.partial"))
    assert any(key.startswith("step-00000001") and "metrics" in key for key in s3.keys(saved))


def test_a_state_larger_than_staging_memory_comes_once(saved, link, tmp_path):
    before = link.received
    checkpoints, state = on_new_disk(tmp_path, saved, staging_bytes=2**21)
    with checkpoints:
        checkpoints.restore()
    assert torch.equal(state["x"], counting()) and link.received - before < 1.1 * BYTES


def test_frozen_weights_are_not_uploaded_again_after_a_lost_disk(run, bucket, tmp_path):
    def shared():
        return [key for key in s3.keys(bucket) if key.startswith("blobs/")]

    with dlrt.CheckpointManager(run, state := fine_tuning_state(), mirror=bucket) as checkpoints:
        train_and_save(checkpoints, state, 3)
    before = shared()
    with dlrt.CheckpointManager(tmp_path / "new", state, mirror=bucket) as checkpoints:
        checkpoints.restore()
        train_and_save(checkpoints, state, 1)
    assert shared() == before != []


def test_a_damaged_object_changes_nothing_and_is_named(saved, run, tmp_path):
    file = max(tensor_files(run), key=os.path.getsize)
    flip(file)
    s3.put(f"{saved}/{file.relative_to(run)}", file.read_bytes())
    checkpoints, state = on_new_disk(tmp_path, saved)
    with pytest.raises(dlrt.CheckpointError, match=r"s3://.*does not match its checksum"):
        checkpoints.restore()
    assert not state["x"].any()


def test_ctrl_c_ends_a_read_that_hangs(saved, link, tmp_path):
    held = []
    link.script = lambda head: held.append(head) or s3.SILENCE if "safetensors" in head else None
    script = f"import dlrt, torch; dlrt.load({saved!r})"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        eventually(lambda: any(head.startswith("GET") for head in held), 100)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=15)[1]


def restore_on_one_node(variables, folder, bucket, is_sharded):
    os.environ.update(variables)
    warnings.filterwarnings("ignore", "(?s).*different set-up")
    weights = torch.zeros(FLOATS)
    if is_sharded:
        weights = distribute_tensor(weights, init_device_mesh("cpu", (2,)), [Shard(0)])
    with dlrt.CheckpointManager(folder, dict(w=dict(x=weights)), mirror=bucket) as checkpoints:
        checkpoints.restore()
        files = len(tensor_files(folder))
        checkpoints.step()
    assert torch.equal(weights.full_tensor() if is_sharded else weights, counting())
    return files


def test_the_ranks_of_a_node_share_one_download_of_what_they_all_need(saved, link, tmp_path):
    before = link.received
    files = on_ranks(
        2, restore_on_one_node, s3.variables(link.endpoint), tmp_path / "a", saved, False
    )
    assert min(files) > 0 and link.received - before < 1.1 * BYTES


def test_each_rank_reads_only_its_own_shard(saved, link, tmp_path):
    variables = s3.variables(link.endpoint)
    on_ranks(2, restore_on_one_node, variables, tmp_path / "a", saved, True)
    before = link.received
    files = on_ranks(2, restore_on_one_node, variables, tmp_path / "b", saved, True)
    assert files == [0, 0] and link.received - before < 1.1 * BYTES


def test_the_first_save_after_a_restore_is_uploaded_from_memory(saved, link, tmp_path):
    def hold(head):
        if "safetensors" in head:
            eventually(lambda: spoiled)

    spoiled = []
    checkpoints, state = on_new_disk(tmp_path, saved)
    with checkpoints:
        checkpoints.restore()
        checkpoints.step()
        checkpoints.wait()
        link.script = hold
        state["x"] += 1
        save = checkpoints.save()
        save.wait()
        spoiled += [os.truncate(file, 0) for file in save.path.glob("*.safetensors")]
    assert command("verify", saved)[0] == 0
    assert torch.equal(dlrt.load(saved)["w"]["x"], counting() + 1)


def test_a_reader_that_a_live_run_overtakes_takes_a_regular_checkpoint(run, bucket, link):
    state, reads = dict(w=dict(x=torch.zeros(9))), []

    def save_continuously():
        before = checkpoints.steps()
        while checkpoints.steps() == before:
            state["w"]["x"] += 1
            checkpoints.step()
            checkpoints.wait()

    def overtake(head):
        if head.startswith("GET") and "state.safetensors" in head:
            reads.append(head)
            save_continuously()
            save_continuously()

    with dlrt.CheckpointManager(run, state, mirror=bucket, continuous_seconds=1e-3) as checkpoints:
        checkpoints.save(1)
        checkpoints.wait()
        save_continuously()
        link.script = lambda head: overtake(head) if len(reads) < 4 else None
        assert not dlrt.load(bucket, only="w")["w"]["x"].any()
    assert "step-00000001" not in reads[0]
