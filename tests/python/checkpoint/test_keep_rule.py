import pytest

import dlrt
from helpers import python, small_state, train


def steps_kept(run, rule, **options):
    state = small_state()
    with dlrt.CheckpointManager(run, state, keep_last=1, keep_rule=rule, **options) as checkpoints:
        for step in range(1, 10):
            train(state)
            checkpoints.save(step).record(loss=step % 3)
            checkpoints.wait()
    return checkpoints.steps()


def test_a_rule_keeps_steps_here_and_in_the_mirror(run, tmp_path):
    def powers_of_two(steps):
        return (step for step in steps if step.bit_count() == 1)

    assert steps_kept(run, powers_of_two, mirror=tmp_path / "mirror") == [1, 2, 4, 8, 9]
    for place in (run, tmp_path / "mirror"):
        assert dlrt.CheckpointManager(place, small_state()).steps() == [1, 2, 4, 8, 9]


def test_a_rule_sees_metrics_and_may_let_a_step_go_later(run):
    def two_newest_good(steps):
        return [step for step in sorted(steps) if steps[step].get("loss") == 1][-2:]

    assert steps_kept(run, two_newest_good) == [4, 7, 9]


@pytest.mark.parametrize(
    "rule",
    [
        lambda steps: 1 / 0,
        lambda steps: None,
        lambda steps: [s > 2 for s in steps],
        lambda steps: {s: s > 2 for s in steps},
    ],
)
def test_a_rule_that_fails_deletes_nothing(run, rule):
    with pytest.warns(UserWarning, match="keep_rule failed"):
        assert steps_kept(run, rule) == list(range(1, 10))


@pytest.mark.slow
def test_a_slow_rule_does_not_outlive_the_script(run, tmp_path):
    script = """
        import sys, time, torch, dlrt
        def slow(steps):
            time.sleep(0.2)
            return []
        state = dict(model=torch.nn.Linear(2, 2))
        with dlrt.CheckpointManager(sys.argv[1], state, mirror=sys.argv[2], keep_rule=slow) as run:
            run.save(1)
            run.save(2)
            sys.exit(3)
    """
    assert python(script, run, tmp_path / "mirror").returncode == 3
