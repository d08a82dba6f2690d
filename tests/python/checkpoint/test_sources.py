"""`restore(source=)` from the checkpoints of other libraries, and with keys renamed."""

import argparse
import collections
import json
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import dlrt
from helpers import assert_same, restore, save, small_model, small_state, snapshot, train


@pytest.fixture
def trained():
    state = small_state(lr=0.03)
    train(state, 3)
    return state


def assert_same_weights(a, b):
    assert_same(dict(a.state_dict()), dict(b.state_dict()))


def assert_trains_alike(a, b):
    for state in (a, b):
        torch.manual_seed(5)
        train(state, 2)
    assert_same_weights(a["model"], b["model"])


def save_dcp(content, path):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That there is no process group.
        dcp.save(content, checkpoint_id=path)


def write_shards(weights, folder):
    folder.mkdir()
    names = {key: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(weights)}
    for name in set(names.values()):
        save_file({key: weights[key] for key in names if names[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


WRITERS = {
    "a.pt": torch.save,
    "pytorch_model.bin": torch.save,
    "wrapped.pt": lambda x, path: torch.save({"state_dict": x}, path),
    "ddp.pt": lambda x, path: torch.save({f"module._orig_mod.{k}": v for k, v in x.items()}, path),
    "a.safetensors": save_file,
    "shards": write_shards,
    "dcp": save_dcp,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_of_weights_goes_to_the_model_and_is_not_needed_again(name, trained, run, tmp_path):
    WRITERS[name](trained["model"].state_dict(), tmp_path / name)
    state = small_state()
    with dlrt.CheckpointManager(run, state) as checkpoints:
        assert checkpoints.restore(source=tmp_path / name) == 0
        assert_same_weights(state["model"], trained["model"])
        train(state)
        checkpoints.step()
    (tmp_path / name).rename(tmp_path / "gone")
    resumed = small_state()
    assert restore(run, resumed, source=tmp_path / name) == 1
    assert_same(snapshot(resumed), snapshot(state))


def test_a_whole_torch_checkpoint_trains_on_to_the_same_bits(trained, run, tmp_path):
    def with_schedule(state):
        return state | dict(scheduler=torch.optim.lr_scheduler.StepLR(state["optimizer"], 2))

    trained, state = with_schedule(trained), with_schedule(small_state(lr=0.03))
    trained["scheduler"].last_epoch = 7
    content = {f"{name}_state_dict": each.state_dict() for name, each in trained.items()}
    extras = dict(args=argparse.Namespace(lr=1), best=np.float64(0.5), global_step=3)
    torch.save(content | extras | dict(log=collections.defaultdict(list, a=[1])), tmp_path / "a.pt")
    known = set(torch.serialization.get_safe_globals())
    step = restore(
        run, state, source=tmp_path / "a.pt", rename=lambda key: key.removesuffix("_state_dict")
    )
    assert (step, state["scheduler"].last_epoch) == (3, 7)
    assert set(torch.serialization.get_safe_globals()) == known
    assert_trains_alike(state, trained)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_dcp_folder_brings_its_optimizer(by_name, trained, run, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, optimizer = trained.values()
    moments = get_optimizer_state_dict(model, optimizer) if by_name else optimizer.state_dict()
    save_dcp({"app": {"model": model.state_dict(), "optim": moments}}, tmp_path / "dcp")
    state = small_state(lr=0.03)
    names = {"optim": "optimizer"}
    restore(run, state, source=tmp_path / "dcp", rename=lambda key: names.get(key, key))
    assert_trains_alike(state, trained)


@pytest.mark.parametrize("kind", ["dlrt", "dcp"])
def test_renamed_weights_keep_their_optimizer_state(kind, trained, run, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    if kind == "dlrt":
        save(tmp_path / kind, trained)
    else:
        moments = get_optimizer_state_dict(*trained.values())
        save_dcp(dict(model=trained["model"].state_dict(), optimizer=moments), tmp_path / kind)
    model = nn.Sequential(collections.OrderedDict(body=small_model()))
    state = dict(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.03))
    restore(run, state, source=tmp_path / kind, rename=lambda key: f"body.{key}")
    assert_trains_alike(state | dict(model=model.body), trained)


def test_a_key_renamed_to_none_is_left_out_and_two_may_not_meet(trained, run, tmp_path):
    torch.save(trained["model"].state_dict(), path := tmp_path / "a.pt")
    state = dict(model=small_model()[:3])
    restore(run, state, source=path, rename=lambda key: None if key[0] == "3" else key)
    assert_same_weights(state["model"], trained["model"][:3])
    with pytest.raises(dlrt.CheckpointError, match=r'both "0\.weight" and "0\.bias" to "0"'):
        restore(run, state, source=path, rename=lambda key: key[0])
    with pytest.raises(TypeError, match="a string or None"):
        restore(run, state, source=path, rename=len)
    with pytest.raises(ValueError, match="source="):
        restore(run, state, rename=str)


def test_tied_weights_saved_once_and_in_half_precision_are_loaded(run, tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    saved, model = tied().bfloat16(), tied()
    save_model(saved, str(tmp_path / "a.safetensors"))
    restore(run, dict(model=model), source=tmp_path / "a.safetensors")
    assert_same_weights(model, saved.float())
    assert model[1].weight is model[0].weight


def test_what_does_not_match_is_named_and_changes_nothing(trained, run, tmp_path):
    state, path = small_state(), tmp_path / "a.pt"
    before = snapshot(state)
    sgd = torch.optim.SGD(trained["model"].parameters(), momentum=0.9)
    weights = trained["model"].state_dict()
    for content, said in [
        (dict(model=weights, opt=sgd.state_dict()), "no entry with that name. It has model, opt"),
        (dict(model=weights, optimizer=sgd.state_dict()), "another kind of optimizer"),
        (weights | {"3.bias": torch.ones(7)}, r"3\.bias is \[7\] in the checkpoint"),
        (trained["model"], "does not hold a dict"),
    ]:
        torch.save(content, path)
        with pytest.raises(dlrt.CheckpointError, match=said):
            restore(run, state, source=path)
        assert_same(snapshot(state), before)
    torch.save(weights, path)
    two = dict(model=small_model(), teacher=small_model())
    with pytest.raises(dlrt.CheckpointError, match=r"2 models\. Name one with only="):
        restore(run, two, source=path)
    restore(run, two, source=path, only="teacher")
    assert_same_weights(two["teacher"], trained["model"])


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_source_runs_code(trained, run, tmp_path):
    content = dict(model=trained["model"].state_dict(), extra=Toucher(tmp_path / "touched"))
    torch.save(content, tmp_path / "a.pt")
    save_dcp(content, tmp_path / "dcp")
    for name in ("a.pt", "dcp"):
        model = small_model()
        restore(run, dict(model=model), source=tmp_path / name)
        assert_same_weights(model, trained["model"])
        with pytest.raises(dlrt.CheckpointError, match="does not know"):
            restore(run, dict(model=model, extra={}), source=tmp_path / name)
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(content["extra"]))
    with pytest.raises(dlrt.CheckpointError, match="not DCP's"):
        restore(run, dict(model=model), source=tmp_path / "dcp")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_truncated_file_is_an_error_that_names_it(name, trained, run, tmp_path):
    WRITERS[name](trained["model"].state_dict(), path := tmp_path / name)
    whole, state = path.read_bytes(), small_state()
    before = snapshot(state)
    for length in [0, 7, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 30)]:
        path.write_bytes(whole[:length])
        with pytest.raises(dlrt.CheckpointError, match=f"cannot read .*{name}"):
            restore(run, state, source=path)
    assert_same(snapshot(state), before)


def test_restore_takes_an_optimizer_that_was_saved_as_its_state_dict(trained, tmp_path):
    dlrt.save({name: each.state_dict() for name, each in trained.items()}, tmp_path / "a")
    dlrt.restore(state := small_state(), tmp_path / "a")
    assert_trains_alike(state, trained)


def two_layers(order="ab", named=False):
    model = nn.ModuleDict({key: nn.Linear(2, 2, bias=False) for key in order})
    members = model.named_parameters() if named else model.parameters()
    return dict(model=model, optimizer=torch.optim.Adam(members))


def save_after_a_step(state, path, **more):
    (state["model"].a.weight.sum() + 2 * state["model"].b.weight.sum()).backward()
    state["optimizer"].step()
    torch.save({name: each.state_dict() for name, each in state.items()} | more, path)


def test_moments_follow_their_names_and_never_a_wrong_position(run, tmp_path):
    save_after_a_step(two_layers(named=True), path := tmp_path / "a.pt")
    restore(run, state := two_layers("ba"), source=path)
    moments = {k: state["optimizer"].state[v.weight]["exp_avg"] for k, v in state["model"].items()}
    assert (moments["a"][0, 0], moments["b"][0, 0]) == (pytest.approx(0.1), pytest.approx(0.2))

    save_after_a_step(two_layers(), path)
    with pytest.raises(dlrt.CheckpointError, match="different order"):
        restore(run, two_layers("ba"), source=path)
    with pytest.warns(UserWarning) as caught:
        restore(run, state := two_layers("b"), source=path, strict=False)
    assert any("groups have [2] parameters" in str(each.message) for each in caught)
    assert not state["optimizer"].state


@pytest.mark.parametrize("kind", ["RAdam", "Adamax", "NAdam", "RMSprop"])
def test_adams_state_is_refused_by_another_optimizer(kind, run, tmp_path):
    save_after_a_step(state := two_layers(), tmp_path / "a.pt")
    state["optimizer"] = getattr(torch.optim, kind)(state["model"].parameters())
    with pytest.raises(dlrt.CheckpointError, match="another kind of optimizer"):
        restore(run, state, source=tmp_path / "a.pt")


@pytest.mark.parametrize("step", [7, 7.0, np.int64(7), torch.tensor(7)], ids=repr)
def test_the_step_is_taken_from_any_kind_of_number(step, run, tmp_path):
    save_after_a_step(two_layers(), tmp_path / "a.pt", step=step)
    assert restore(run, two_layers(), source=tmp_path / "a.pt") == 7


@pytest.mark.parametrize("write", [torch.save, dlrt.save], ids=["torch", "dlrt"])
def test_entries_can_be_swapped_or_replaced(write, run, tmp_path):
    saved = dict(model=small_model(), ema=small_model())
    write({name: each.state_dict() for name, each in saved.items()}, tmp_path / "a")
    for names in ({"ema": "model", "model": "ema"}, {"ema": "model", "model": None}):
        state = {name: small_model() for name in filter(None, names.values())}
        restore(run, state, source=tmp_path / "a", rename=lambda key, n=names: n.get(key, key))
        assert_same_weights(state["model"], saved["ema"])


def test_ambiguous_weights_are_refused(run, tmp_path):
    path, state = tmp_path / "a.pt", dict(model=two_layers()["model"])
    weights = state["model"].state_dict()
    torch.save(weights | {"module.a.weight": torch.ones(2, 2)}, path)
    with pytest.raises(dlrt.CheckpointError, match=r"a\.weight twice"):
        restore(run, state, source=path)
    torch.save({"teacher": weights}, path)
    with pytest.raises(dlrt.CheckpointError, match="no entry with that name"):
        restore(run, state | dict(teacher=small_model()), source=path, only="model")
    torch.save(weights, path)
    state["model"].b.weight = state["model"].a.weight
    with pytest.raises(dlrt.CheckpointError, match="are tied in the model, but differ"):
        restore(run, state, source=path)


def test_the_index_says_which_shard_has_a_tensor(run, tmp_path):
    model = two_layers()["model"]
    write_shards(weights := model.state_dict(), tmp_path / "hub")
    stale = {"a.weight": torch.zeros(2, 2), "b.weight": weights["b.weight"]}
    save_file(stale, tmp_path / "hub/model-00002-of-00002.safetensors")
    restore(run, state := dict(model=two_layers()["model"]), source=tmp_path / "hub")
    assert_same_weights(state["model"], model)


def test_a_schedule_from_dcp_keeps_its_milestones(trained, run, tmp_path):
    def scheduler_of(state):
        return torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [2, 5])

    save_dcp(dict(scheduler=scheduler_of(trained).state_dict()), tmp_path / "dcp")
    restore(
        run, dict(scheduler=(scheduler := scheduler_of(small_state()))), source=tmp_path / "dcp"
    )
    assert_same(scheduler.milestones, collections.Counter([2, 5]))


def test_a_flattened_dcp_optimizer_and_lightnings_lists_are_read(trained, run, tmp_path):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = get_state_dict(*trained.values(), options=options)
    save_dcp({**weights, "optimizer": moments}, tmp_path / "dcp")
    torch.save(
        dict(model=weights, optimizer=[trained["optimizer"].state_dict()]), tmp_path / "ckpt"
    )
    for name in ("dcp", "ckpt"):
        restore(run, state := small_state(lr=0.03), source=tmp_path / name)
        assert_same(snapshot(state), snapshot(trained))


def test_a_source_that_matches_no_weight_is_an_error_even_if_not_strict(trained, run, tmp_path):
    weights = {f"net.{key}": each for key, each in trained["model"].state_dict().items()}
    torch.save(weights, tmp_path / "a.pt")
    said = r"(?s)0 of the model's 9 tensors match.*0\.weight is in the model.*net\.0.*rename="
    for strict in (True, False):
        with pytest.raises(dlrt.CheckpointError, match=said):
            restore(run, small_state(), source=tmp_path / "a.pt", strict=strict)
    torch.save(dict(state_dict=weights, global_step=5), tmp_path / "a.pt")
    with pytest.raises(dlrt.CheckpointError, match=r"(?s)no tensor.*It has state_dict"):
        restore(run, small_state(), source=tmp_path / "a.pt", strict=False)


@pytest.mark.parametrize("kind", ["dlrt", "dcp"])
@pytest.mark.parametrize("was_wrapped", [False, True])
def test_activation_checkpointing_may_come_and_go(kind, was_wrapped, run, tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.checkpoint.state_dict import get_state_dict

    def made(is_wrapped):
        model = small_model()
        model[0] = checkpoint_wrapper(model[0]) if is_wrapped else model[0]
        return dict(model=model, optimizer=torch.optim.AdamW(model.parameters()))

    train(saved := made(was_wrapped))
    if kind == "dlrt":
        save(tmp_path / kind, saved)
    else:
        save_dcp(dict(zip(saved, get_state_dict(*saved.values()), strict=True)), tmp_path / kind)
    restore(run, state := made(not was_wrapped), source=tmp_path / kind)
    assert_trains_alike(state, saved)


def test_a_saved_state_dict_is_restored_into_its_model(trained, tmp_path):
    dlrt.save(trained["model"].state_dict(), tmp_path / "a")
    dlrt.restore(state := dict(model=small_model()), tmp_path / "a")
    assert_same_weights(state["model"], trained["model"])


def test_a_folder_that_is_not_understood_names_the_file_to_pass(trained, run, tmp_path):
    (tmp_path / "peft").mkdir()
    save_file(trained["model"].state_dict(), tmp_path / "peft/adapter_model.safetensors")
    with pytest.raises(dlrt.CheckpointError, match=r"but it has .*adapter_model\.safetensors"):
        restore(run, small_state(), source=tmp_path / "peft")
