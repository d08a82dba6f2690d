import json
import time

import pytest
import torch

import dlrt
from helpers import assert_same, seed_everything, small_state, snapshot, train


def on_disk(place):
    """By step, whether that checkpoint is a continuous save."""
    manifests = [
        json.loads(path.read_text())["checkpoint"] for path in place.glob("step-*/manifest.json")
    ]
    return {each["step"]: '"transient"' in json.dumps(each) for each in manifests}


def until_a_continuous_save(checkpoints, state, run):
    began = checkpoints.current_step
    while not any(is_so and step > began for step, is_so in on_disk(run).items()):
        train(state)
        checkpoints.step()
        checkpoints.wait()
        time.sleep(0.02)


@pytest.mark.parametrize("keep_last", [2, None])
def test_continuous_saves_replace_one_another_and_no_other(keep_last, run, tmp_path):
    state, mirror, regular = small_state(), tmp_path / "mirror", []
    options = dict(continuous_seconds=1e-3, keep_last=keep_last, mirror=mirror)
    with dlrt.CheckpointManager(run, state, **options) as checkpoints:
        for _ in range(2):
            train(state)
            regular.append(checkpoints.current_step + 1)
            checkpoints.save(regular[-1])
            for _ in range(2):
                until_a_continuous_save(checkpoints, state, run)
        found = on_disk(run)
        assert sorted(step for step in found if not found[step]) == regular
        assert sum(found.values()) <= 2
    for place in (run, mirror):
        assert on_disk(place) == dict.fromkeys(
            [*regular, checkpoints.current_step][-(keep_last or 3) :], False
        )


def test_a_run_resumes_from_a_continuous_save_to_the_same_bits(run):
    seed_everything(0)
    state = small_state()
    with (
        pytest.raises(ZeroDivisionError),
        dlrt.CheckpointManager(run, state, continuous_seconds=1e-3) as checkpoints,
    ):
        until_a_continuous_save(checkpoints, state, run)
        train(state, 2)
        1 / 0  # noqa: B018
    resumed = small_state()
    step = dlrt.CheckpointManager(run, resumed).restore()
    train(resumed, checkpoints.current_step + 2 - step)
    assert step > 0
    assert_same(snapshot(resumed), snapshot(state))


def test_a_rule_sees_no_continuous_save_and_an_evaluated_one_stays(run):
    state, seen = small_state(), set()
    options = dict(continuous_seconds=1e-3, keep_rule=lambda steps: seen.update(steps) or [])
    with dlrt.CheckpointManager(run, state, **options) as checkpoints:
        until_a_continuous_save(checkpoints, state, run)
        assert not seen
        evaluator = dlrt.CheckpointManager(run, small_state())
        step = evaluator.restore()
        with evaluator.evaluating() as saved:
            for _ in range(3):
                until_a_continuous_save(checkpoints, state, run)
            saved.record(loss=0.5)
    assert dlrt.CheckpointManager(run, state, keep_best=dlrt.Best("loss")).restore("best") == step


def test_continuous_saves_do_not_pile_up_while_a_buffer_is_infinite(run):
    state = small_state()
    state["model"].register_buffer("best", torch.tensor(float("inf")))
    with (
        pytest.warns(UserWarning, match="NaN or infinity"),
        dlrt.CheckpointManager(run, state, continuous_seconds=1e-3) as checkpoints,
    ):
        for _ in range(5):
            until_a_continuous_save(checkpoints, state, run)
        assert len(on_disk(run)) <= 2


def test_evaluated_continuous_saves_push_out_no_regular_one(run):
    state = small_state()
    with dlrt.CheckpointManager(run, state, continuous_seconds=1e-3, keep_last=2) as checkpoints:
        checkpoints.save(1)
        for _ in range(5):
            until_a_continuous_save(checkpoints, state, run)
            evaluator = dlrt.CheckpointManager(run, small_state())
            evaluator.restore()
            with evaluator.evaluating():
                pass
        assert 1 in on_disk(run) and len(on_disk(run)) <= 4
