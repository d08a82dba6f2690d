import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dlrt
from helpers import (
    ROOT,
    assert_same,
    command,
    fine_tuning_state,
    flip,
    save,
    small_state,
    snapshot,
    train,
    train_and_save,
)


@pytest.fixture
def state(run, tmp_path):
    """Of a run with three checkpoints, whose second has the least loss."""
    state = fine_tuning_state()
    with dlrt.CheckpointManager(run, state, mirror=tmp_path / "mirror") as checkpoints:
        for loss in (float("nan"), 0.25, 0.5):
            train_and_save(checkpoints, state, 1).record(loss=loss)
    return state


def facts(*args):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(command(*args, "--json")[1], parse_constant=refuse)


def test_ls_gives_sizes_metrics_and_where_each_lies(run, state, tmp_path):
    first, second, third = sorted(path for path in run.glob("step-*") if path.is_dir())
    shutil.rmtree(first)
    shutil.rmtree(tmp_path / "mirror" / third.name)
    (second / "model.part.safetensors").unlink()
    found = facts("ls", run)
    assert (found["status"], found["mirror"]) == ("finished", str(tmp_path / "mirror"))
    assert [(each["places"], each["metrics"]["loss"]) for each in found["checkpoints"]] == [
        (["mirror"], "nan"),
        (["here (damaged)", "mirror"], 0.25),
        (["here"], 0.5),
    ]
    newest = found["checkpoints"][-1]
    assert newest["bytes"] == sum(path.stat().st_size for path in third.iterdir())
    assert newest["shared_bytes"] == next(third.glob("*.shared-*")).stat().st_size
    assert newest["time"] == pytest.approx((third / "manifest.json").stat().st_mtime)
    assert command("ls", third)[1].splitlines()[1].split()[:4] == [
        "3",
        third.name,
        "2.18MB",
        "2.11MB",
    ]


def test_ls_goes_on_without_a_remembered_mirror_that_is_out_of_reach(run, state, tmp_path):
    shutil.rmtree(tmp_path / "mirror")
    (tmp_path / "mirror").touch()
    code, output, errors = command("ls", run)
    assert (
        code == 0
        and output.count(" here ") == 3
        and "the mirror's checkpoints are not listed" in errors
    )
    assert command("ls", run, "--mirror", tmp_path / "mirror")[0] == 2


@pytest.mark.parametrize("version", ["1", "2"])
def test_verify_finds_a_flipped_byte_in_any_file_of_any_format(tmp_path, version):
    run = shutil.copytree(ROOT / "tests/formats" / version, tmp_path / "run")
    assert facts("verify", run)["ok"] and dlrt.load(run)
    for path in run.glob("step-*/*"):
        for offset in (9, -3):
            flip(path, offset)
            code, output, _ = command("verify", run)
            assert code == 1 and str(path) in output
            flip(path, offset)


def test_diff_names_what_differs(run, state, tmp_path):
    assert facts("diff", run, tmp_path / "mirror")["identical"]
    code, output, _ = command("diff", run / "step-00000002.1.2", run, "--only", "model")
    assert code == 1
    changed = ["model/0.weight", "model/0.bias", "model/3.weight", "model/3.bias"]
    assert [line.partition(":")[0] for line in output.splitlines()[:-1]] == changed
    save(tmp_path / "more", state | {"extra": {}}, step=3)
    assert facts("diff", run, tmp_path / "more")["differences"] == ["extra: in one state only"]


def test_load_takes_a_run_a_step_the_best_or_a_checkpoint(run, state):
    assert_same(dlrt.load(run, only="model"), {"model": dict(state["model"].state_dict())})
    second = dlrt.load(run / "step-00000002.1.2")
    assert_same(dlrt.load(run, 2), second)
    assert_same(dlrt.load(run, dlrt.Best("loss")), second)
    flip(run / "step-00000003.1.3/model.part.safetensors")
    with pytest.warns(UserWarning, match="skipped a damaged"):
        assert_same(dlrt.load(run), second)
    with pytest.raises(dlrt.CheckpointError, match="checksum"):
        dlrt.load(run / "step-00000003.1.3")
    with pytest.raises(dlrt.CheckpointError, match=r'no "ema"\. It has model, optimizer'):
        dlrt.load(run, 2, only="ema")


def test_an_exported_pt_file_resumes_in_plain_torch(run, tmp_path):
    def grouped():
        model = small_state()["model"]
        groups = [dict(params=model[3].parameters(), lr=0.1), dict(params=model[:3].parameters())]
        return dict(model=model, optimizer=torch.optim.AdamW(groups))

    state, other = grouped(), grouped()
    train(state, 2)
    save(run, state)
    assert command("export", run, tmp_path / "out.pt")[::2] == (0, "")
    for name, saved in torch.load(tmp_path / "out.pt", weights_only=True).items():
        other[name].load_state_dict(saved)
    assert_same(snapshot(other), snapshot(state))


def test_exported_safetensors_load_strictly_with_tied_and_strided_weights(run, tmp_path):
    model = nn.ModuleDict(dict(a=nn.Linear(3, 3), b=nn.Linear(3, 3), c=nn.Conv2d(2, 3, 2).half()))
    model.b.weight = model.a.weight
    model.register_buffer("odd", torch.tensor([True, False, True]))
    model.register_buffer("none", torch.zeros(0))
    save(run, dict(model=model.to(memory_format=torch.channels_last), other={"n": 1}))
    assert command("export", run, tmp_path / "out.safetensors")[::2] == (0, "")
    assert_same(load_file(tmp_path / "out.safetensors"), dict(model.state_dict()))


def test_export_chooses_by_a_metric_and_says_what_it_cannot_do(run, state, tmp_path):
    out = tmp_path / "out.safetensors"
    assert facts("export", run, out, "--min", "loss")["step"] == 2
    kept = out.read_bytes()
    assert "--force" in command("export", run, out)[2]
    assert "--only" in command("export", run, out, "--force", "--only", "ema")[2]
    assert out.read_bytes() == kept
    assert "left out" in command("export", run, out, "--force", "--only", "optimizer")[2]
    assert "that ends in" in command("export", run, tmp_path / "out.onnx")[2]
    save(tmp_path / "numpy", {"x": {"a": np.ones(2)}})
    assert "weights_only=False" in command("export", tmp_path / "numpy", tmp_path / "a.pt")[2]


@pytest.mark.parametrize("words", ["ls", "verify", "diff .", "export"])
def test_a_place_with_no_checkpoint_is_an_error_and_is_not_made(tmp_path, words, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, errors = command(*words.split(), "absent", *["a.pt"] * (words == "export"))
    assert code == 2 and "holds no checkpoint" in errors and not any(tmp_path.iterdir())


def test_load_takes_one_tensor_or_submodule_and_reads_nothing_else(run):
    state = small_state() | dict(log={"a/b": [1, {"c": 2, "d": 3}], "e": 4})
    train(state)
    checkpoint = save(run, state)
    flip(checkpoint / "optimizer.safetensors")
    weights = state["model"].state_dict()
    assert_same(dlrt.load(run, only="model/3.bias"), {"model": {"3.bias": weights["3.bias"]}})
    assert list(dlrt.load(run, only="model/0")["model"]) == ["0.weight", "0.bias"]
    assert dlrt.load(run, only=["log/a/b/1/c", "log/e"]) == {"log": {"a/b": {1: {"c": 2}}, "e": 4}}
    with pytest.raises(dlrt.CheckpointError, match=r'no "model/3.b". model has 0.weight, 0.bias'):
        dlrt.load(run, only="model/3.b")


def test_load_takes_a_path_that_is_not_utf8(tmp_path):
    dlrt.save(dict(epoch=3), path := tmp_path / "caf\udce9")
    assert dlrt.load(path) == dict(epoch=3)


def test_ls_of_a_folder_lists_its_runs_and_single_checkpoints(tmp_path):
    save(tmp_path / "a", small_state(), 5)
    newest = save(tmp_path / "sweep/lr=1/checkpoints", small_state(), 7)
    dlrt.save(small_state(), tmp_path / "best")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text("{}")
    runs = facts("ls", tmp_path)["runs"]
    assert [(r["path"], r["status"], r["step"], r["checkpoints"]) for r in runs] == [
        ("a", "finished", 5, 1),
        ("best", "single checkpoint", None, 1),
        ("sweep/lr=1/checkpoints", "finished", 7, 1),
    ]
    assert runs[2]["bytes"] == pytest.approx(sum(p.stat().st_size for p in newest.iterdir()), 0.05)
    assert command("ls", tmp_path)[1].splitlines()[1].split()[:4] == ["a", "finished", "5", "1"]
    assert "single checkpoint" in command("ls", tmp_path / "best")[1]
    assert command("ls", tmp_path / "site")[0] == 2


def test_broken_links_are_named_and_never_replaced(run, tmp_path):
    save(run, state := small_state())
    (link := tmp_path / "link.pt").symlink_to(tmp_path / "target.pt")
    (tmp_path / "loop").symlink_to("loop")
    for path in (link, link / "below"):
        for write in (dlrt.save, lambda state, path: save(path, state)):
            with pytest.raises(dlrt.CheckpointError, match=r"link\.pt is a broken symbolic link"):
                write(state, path)
    assert command("export", run, link)[0] == 2
    assert command("export", run, link, "--force")[0] == 0
    assert link.is_symlink() and torch.load(tmp_path / "target.pt").keys() == state.keys()
    assert [each["path"] for each in facts("ls", tmp_path)["runs"]] == ["run"]
