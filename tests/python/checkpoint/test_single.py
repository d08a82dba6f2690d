import shutil
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import dlrt
from helpers import assert_same, command, flip, python, save, small_state, snapshot, train
from launching import on_ranks

Point = namedtuple("Point", "x y")


def trained_state(seed=0):
    torch.manual_seed(seed)
    state = small_state()
    state["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(state["optimizer"], 10)
    for _ in range(3):
        train(state)
        state["scheduler"].step()
    return state


def test_objects_are_restored_in_place_and_train_on_to_the_same_bits(run):
    straight = trained_state()
    dlrt.save(straight, run)
    train(straight)
    resumed = small_state()
    resumed["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(resumed["optimizer"], 10)
    dlrt.restore(resumed, run, random_state=True)
    train(resumed)
    assert_same(dict(snapshot(resumed)["model"]), dict(snapshot(straight)["model"]))
    assert resumed["scheduler"].get_last_lr() == straight["scheduler"].get_last_lr()
    assert command("verify", run)[0] == 0


def test_a_restore_leaves_the_generators_and_other_entries_alone(run):
    dlrt.save(trained_state(), run)
    model, before = trained_state(1)["model"], torch.get_rng_state()
    dlrt.restore(dict(model=model), run)
    assert torch.get_rng_state().equal(before)
    assert model[0].weight.equal(trained_state()["model"][0].weight)


def test_what_torch_save_is_usually_given_comes_back(run):
    state = trained_state()
    tree = snapshot(state) | dict(epoch=3, name="é", best=None, at=Point(1, 2.5), shape=(2, [3]))
    dlrt.save(tree, run)
    loaded = dlrt.load(run)
    assert_same(dict(loaded["model"]), dict(tree["model"]))
    assert_same(loaded["optimizer"], tree["optimizer"])
    values = dict(epoch=0, name="", best=1.0, at=None, shape=())
    dlrt.restore(values, run)
    assert_same(values, {name: tree[name] for name in values})

    dlrt.save(state["model"].state_dict(), run)
    other = trained_state(1)["model"]
    dlrt.restore(other.state_dict(), run)
    assert_same(other.state_dict(), state["model"].state_dict())


def test_a_save_replaces_the_last_one_whole_and_leaves_nothing_beside_it(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    dlrt.save(trained_state(), tmp_path / "link")
    dlrt.save(dict(step=2), f"{tmp_path}/link/")
    assert dlrt.load(tmp_path / "real") == dict(step=2)
    assert (
        sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]
        and (tmp_path / "link").is_symlink()
    )
    assert not (tmp_path / "real/model.safetensors").exists()


def own_file_in_a_checkpoint(path):
    dlrt.save(dict(step=1), path)
    (path / "notes.txt").write_text("mine")


def damaged_manifest(path):
    dlrt.save(dict(step=1), path)
    flip(path / "manifest.json", 60)


OCCUPANTS = {
    "it is a file": lambda path: torch.save(1, path),
    "it contains notes.txt": own_file_in_a_checkpoint,
    "it contains": lambda path: save(path, small_state()),
    "of a CheckpointManager": lambda path: shutil.copytree(
        save(path.with_name("other"), small_state()), path
    ),
    "is damaged": damaged_manifest,
}


@pytest.mark.parametrize("why", OCCUPANTS)
def test_nothing_else_is_replaced(run, why):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in run.parent.rglob("*")}

    OCCUPANTS[why](run)
    before = files()
    with pytest.raises(dlrt.CheckpointError, match=why):
        dlrt.save(dict(step=2), run)
    assert files() == before


def test_bad_arguments_are_named_and_a_bad_state_keeps_the_last_checkpoint(run):
    dlrt.save(dict(step=1), run)
    with pytest.raises(TypeError, match="state must map names"):
        dlrt.save(torch.zeros(3), run)
    with pytest.raises(ValueError, match="Give a local path"):
        dlrt.save(dict(step=2), "s3://bucket/a")
    with pytest.raises(dlrt.CheckpointError, match="cannot save step"):
        dlrt.save(dict(step=threading.Lock()), run)
    with pytest.raises(dlrt.CheckpointError, match="no position to save"):
        dlrt.save(dict(loader=torch.utils.data.DataLoader([1])), run)
    with pytest.raises(dlrt.CheckpointError, match="no entry with that name"):
        dlrt.restore(dict(epoch=0), run)
    with pytest.raises(dlrt.CheckpointError, match="holds no checkpoint"):
        dlrt.restore(dict(step=0), run / "missing")
    assert dlrt.load(run) == dict(step=1)


def test_a_damaged_checkpoint_changes_nothing(run):
    dlrt.save(trained_state(), run)
    flip(run / "optimizer.safetensors")
    state = trained_state(1)
    before = snapshot(state)
    with pytest.raises(dlrt.CheckpointError, match="checksum"):
        dlrt.restore(state, run)
    assert_same(snapshot(state), before)


def test_a_save_in_the_background_holds_the_state_as_it_was(run):
    weight = torch.zeros(1 << 22)
    for value in range(3):
        saved = dlrt.async_save(dict(weight=weight.fill_(value)), run)
        weight.fill_(9)
    saved.wait()
    assert saved.done() and saved.path == run
    assert dlrt.load(run)["weight"].eq(2).all()


LIMITED = """
    import resource, signal, sys, dlrt, torch
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 25, 1 << 25))
    failing = dlrt.async_save(dict(x=torch.ones(1 << 24)), sys.argv[1])
"""


def test_a_process_waits_for_its_save_at_exit_and_hears_of_an_earlier_failure(run):
    code = """
    dlrt.async_save(dict(x=torch.ones(1 << 22)), sys.argv[1])
    try:
        failing.wait()
    except dlrt.CheckpointError as error:
        print(error)
    """
    result = python(LIMITED + code, run)
    assert result.returncode == 0 and "File too large" in result.stdout, result.stderr
    assert "an earlier async_save has failed" in result.stderr
    assert dlrt.load(run)["x"].sum() == 1 << 22
    assert list(run.parent.iterdir()) == [run]


def test_a_last_save_that_fails_unheard_fails_the_process(run):
    result = python(LIMITED, run)
    assert result.returncode == 1 and "File too large" in result.stderr


def test_a_load_and_other_threads_wait_their_turn(run):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda step: dlrt.save(dict(step=step), run), range(8)))
    dlrt.async_save(dict(step=-1, weight=torch.zeros(1 << 22)), run)
    assert dlrt.load(run, only="step") == dict(step=-1)


def test_what_cannot_be_filled_in_place_is_an_error(run):
    layer = torch.nn.Linear(2, 2, bias=False)
    dlrt.save(dict(model=layer.state_dict(), counts=np.array([300])), run)
    for other in (torch.nn.Linear(2, 2), torch.nn.Linear(3, 2, bias=False)):
        with pytest.raises(dlrt.CheckpointError, match='cannot restore "model"'):
            dlrt.restore(dict(model=other.state_dict()), run)
    for counts in (np.zeros(3, np.int64), np.zeros(1, np.int8)):
        with pytest.raises(dlrt.CheckpointError, match="does not fit"):
            dlrt.restore(dict(counts=counts), run)
    fresh = torch.nn.Linear(2, 2, bias=False)
    dlrt.restore(dict(model=fresh.state_dict()), run)
    assert fresh.weight.equal(layer.weight)


def test_a_parameter_in_a_tuple_is_filled_in_place(run):
    dlrt.save(dict(pair=(torch.nn.Parameter(torch.ones(2)), 5)), run)
    state = dict(pair=(parameter := torch.nn.Parameter(torch.zeros(2)), 0))
    dlrt.restore(state, run)
    assert state["pair"][0] is parameter and parameter.eq(1).all() and state["pair"][1] == 5


def test_groups_that_began_with_one_tensor_for_a_rate_get_their_own(run):
    def make():
        groups = [dict(params=[torch.nn.Parameter(torch.ones(1))]) for _ in range(2)]
        return torch.optim.Adam(groups, torch.tensor(0.5))

    optimizer, fresh = make(), make()
    optimizer.param_groups[1]["lr"] = torch.tensor(0.25)
    dlrt.save(dict(optimizer=optimizer), run)
    dlrt.restore(dict(optimizer=fresh), run)
    assert [group["lr"] for group in fresh.param_groups] == [0.5, 0.25]


def test_a_private_directory_stays_private_and_the_working_one_stays(run, monkeypatch):
    run.mkdir(0o700)
    dlrt.save(dict(step=1), run)
    assert run.stat().st_mode & 0o777 == 0o700
    monkeypatch.chdir(run)
    with pytest.raises(dlrt.CheckpointError, match="working directory"):
        dlrt.save(dict(step=2), ".")
    with pytest.raises(dlrt.CheckpointError, match=r"is a file.*torch\.load"):
        dlrt.restore(dict(step=0), "manifest.json")


def test_a_managers_newest_checkpoint_can_be_restored(run):
    state = trained_state()
    save(run, state)
    other = trained_state(1)
    dlrt.restore(other, run)
    assert_same(snapshot(other)["model"], snapshot(state)["model"])


def sharded_job(path, saves):
    rank = torch.distributed.get_rank()
    torch.manual_seed(0 if saves else 1)
    model = torch.distributed.fsdp.fully_shard(torch.nn.Linear(6, 6))
    state = dict(model=model, epoch=7 if saves else 0, own=dlrt.PerRank(rank if saves else -1))
    if saves:
        dlrt.save(state | dict(epoch=6), path)
        dlrt.async_save(state, path)
        with pytest.raises(dlrt.CheckpointError, match="Every rank must make the same calls"):
            dlrt.save(state, path / str(rank))
        dlrt.save(dict(rank=rank), path.with_name(f"own-{rank}"), distributed=False)
    else:
        del state["own"]
        dlrt.restore(state, path)
    return model.weight.full_tensor().tolist(), state["epoch"]


def test_ranks_save_together_and_another_number_of_them_restores(run):
    saved = on_ranks(2, sharded_job, run, True)
    assert on_ranks(3, sharded_job, run, False) == [saved[0]] * 3
    assert dlrt.load(run.with_name("own-1")) == dict(rank=1)
