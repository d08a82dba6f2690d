"""Damage, mismatches, and the choice of what to restore."""

import json
import os
import shutil

import pytest
import torch
from torch import nn

import dlrt
from helpers import assert_same, flip, restore, save, small_model, small_state, snapshot, train


def become_pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "tensor": ("model.safetensors", lambda path: flip(path, -1)),
    "moment": ("optimizer.safetensors", lambda path: flip(path, 4100)),
    "generator": ("rank-0.safetensors", lambda path: flip(path, -1)),
    "header": ("model.safetensors", lambda path: flip(path, 30)),
    "manifest": ("manifest.json", lambda path: flip(path, 300)),
    "cut short": ("model.safetensors", lambda path: os.truncate(path, 4100)),
    "empty manifest": ("manifest.json", lambda path: os.truncate(path, 0)),
    "huge manifest": ("manifest.json", lambda path: os.truncate(path, 2**40)),
    "pipe": ("manifest.json", become_pipe),
    "deleted": ("optimizer.safetensors", os.unlink),
    "no manifest": ("manifest.json", os.unlink),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_falls_back_with_a_warning_and_never_to_a_fresh_start(run, kind):
    name, damage = DAMAGE[kind]
    state, loaded = small_state(), small_state()
    with dlrt.CheckpointManager(run, state) as checkpoints:
        train(state)
        first, expected = checkpoints.save(1).path, snapshot(state)
        train(state)
        second = checkpoints.save(2).path

    damage(second / name)
    with pytest.warns(UserWarning, match=f"{second.name}/{name}"):
        assert restore(run, loaded) == 1
    assert_same(snapshot(loaded), expected)

    damage(first / name)
    train(loaded)
    before = snapshot(loaded)
    with pytest.raises(dlrt.CheckpointError, match="damaged"):
        restore(run, loaded)
    assert_same(snapshot(loaded), before)


def test_a_fallback_follows_the_parent_and_not_an_abandoned_branch(run):
    with dlrt.CheckpointManager(run, small_state()) as checkpoints:
        checkpoints.save(100)
        checkpoints.save(700)
        checkpoints.restore(100)
        newest = checkpoints.save(200).path
    flip(newest / "model.safetensors", -1)
    with pytest.warns(UserWarning, match="damaged"):
        assert restore(run, small_state()) == 100


def with_head(classes):
    model = nn.ModuleDict(dict(body=nn.Linear(4, 8), head=nn.Linear(8, classes)))
    optimizer = torch.optim.Adam(model.parameters())
    model.head(model.body(torch.randn(4))).sum().backward()
    optimizer.step()
    return dict(model=model, optimizer=optimizer)


def test_a_mismatch_is_an_error_that_changes_nothing(run):
    save(run, with_head(10))
    state = with_head(100)
    before = snapshot(state)
    message = r"head.weight is \[10, 8\] in the checkpoint and \[100, 8\] in the model"
    with pytest.raises(dlrt.CheckpointError, match=message):
        restore(run, state)
    assert_same(snapshot(state), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(more={}), "no entry with that name"),
        (lambda s: s["model"].double(), "float32 in the checkpoint and float64"),
        (lambda s: s["model"].pop(3), "3.weight is in the checkpoint but not the model"),
        (lambda s: s.update(optimizer=torch.optim.SGD(s["model"].parameters())), "AdamW .* SGD"),
        (lambda s: s.update(optimizer=small_model()), "is in the model but not the checkpoint"),
        (lambda s: s.update(model=torch.ones(1)), "another kind of object"),
    ],
)
def test_each_kind_of_mismatch_is_named(run, change, message):
    save(run, small_state())
    state = small_state()
    change(state)
    with pytest.raises(dlrt.CheckpointError, match=message):
        restore(run, state)


def test_without_strict_what_fits_is_loaded(run):
    saved, state = with_head(10), with_head(100)
    head = state["model"].head.weight.clone()
    save(run, saved)
    with pytest.warns(UserWarning, match="head.weight"):
        restore(run, state, strict=False)
    assert_same(state["model"].body.state_dict(), saved["model"].body.state_dict())
    assert torch.equal(state["model"].head.weight, head)
    assert set(state["optimizer"].state) == set(state["model"].body.parameters())


def test_an_object_that_refuses_its_state_leaves_the_weights_alone(run):
    class Fussy:
        def state_dict(self):
            return {"counts": 1}

        def load_state_dict(self, state):
            raise KeyError("count")

    save(run, small_state() | dict(fussy=Fussy()))
    state = small_state()
    before = snapshot(state)
    with pytest.raises(dlrt.CheckpointError, match='"fussy": KeyError'):
        restore(run, state | dict(fussy=Fussy()))
    assert_same(snapshot(state), before)


@pytest.mark.parametrize("names_a_checkpoint", [False, True])
def test_a_warm_start_applies_only_until_the_run_has_its_own_checkpoint(run, names_a_checkpoint):
    pretrained, state, resumed = small_state(), small_state(), small_state()
    train(pretrained)
    path = save(run / "pre", pretrained, 700)
    start = dict(source=path if names_a_checkpoint else run / "pre", only=["model"])
    with dlrt.CheckpointManager(run / "fine", state) as checkpoints:
        assert checkpoints.restore(**start) == 0
        assert_same(state["model"].state_dict(), pretrained["model"].state_dict())
        assert not state["optimizer"].state
        train(state)
        checkpoints.step()
    shutil.rmtree(run / "pre")
    assert restore(run / "fine", resumed, **start) == 1
    assert_same(snapshot(resumed), snapshot(state))


def test_asking_for_what_is_not_there_is_an_error(run):
    assert restore(run, small_state()) == 0
    with pytest.raises(dlrt.CheckpointError, match="holds no checkpoint"):
        restore(run, small_state(), source=run / "typo")
    with pytest.raises(ValueError, match="modle"):
        restore(run, small_state(), only=["modle"])
    save(run, small_state(), 5)
    with pytest.raises(dlrt.CheckpointError, match=r"no checkpoint of step 4. It has steps \[5\]"):
        restore(run, small_state(), 4)
    with pytest.raises(ValueError, match="keep_best"):
        restore(run, small_state(), "best")


def test_a_changed_thread_count_is_warned_of(run):
    path = save(run, small_state())
    environment = json.loads((path / "manifest.json").read_text())["checkpoint"]["environment"]
    assert torch.__version__.startswith(environment["torch"])
    torch.set_num_threads(3)
    try:
        with pytest.warns(UserWarning, match="threads was 1 and is now 3"):
            restore(run, small_state())
    finally:
        torch.set_num_threads(1)


def test_a_copy_without_hidden_files_under_any_name_resumes_and_goes_on(run, tmp_path):
    with dlrt.CheckpointManager(run, {}) as checkpoints:
        checkpoints.save(1)
    copied = tmp_path / os.fsdecode(b"a {b} \xff\xc3\xa9")
    shutil.copytree(run, copied, ignore=shutil.ignore_patterns(".*"))
    with dlrt.CheckpointManager(f"{copied}/", {}) as checkpoints:
        assert checkpoints.restore() == 1
        assert checkpoints.save(2).path == copied / "step-00000002.2.1"
        with pytest.raises(dlrt.CheckpointError, match=r"a \{b\}"):
            checkpoints.restore(9)
