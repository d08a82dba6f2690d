import contextlib
import json
import os
import pty
import shutil
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlrt
from launching import on_ranks


def log_of(run, event=None):
    lines = map(json.loads, (run / "meter.jsonl").read_text().splitlines())
    return [line for line in lines if line.get("event") == event]


def covered(run):
    return [
        n for line in log_of(run) for n in range(line["step"] - line["steps"] + 1, line["step"] + 1)
    ]


def job(run, until, end="error", saves=5, lines=2, **options):
    """Goes on with a run. Its loss is the step's number."""
    meter = dlrt.Meter(run, every_steps=lines, progress=False)
    with (
        dlrt.SpotWatcher(signals=()) as watcher,
        contextlib.suppress(dlrt.Preempted, InterruptedError),
        dlrt.CheckpointManager(
            run, dict(w=torch.ones(1)), every_steps=saves, meter=meter, watcher=watcher, **options
        ) as checkpoints,
    ):
        for step in range(checkpoints.restore() + 1, until + 1):
            meter.record(loss=torch.tensor(float(step)), samples=8)
            if step == until and end == "notice":
                watcher.trigger()
            checkpoints.step()
        if end == "error":
            checkpoints.wait()
            raise InterruptedError


@given(
    st.lists(st.tuples(st.integers(1, 30), st.sampled_from(["error", "notice"])), max_size=3),
    st.integers(3, 9),
    st.integers(1, 9),
)
def test_each_step_is_in_the_log_once_whatever_the_restarts(tmp_path_factory, stops, saves, lines):
    run = tmp_path_factory.mktemp("run")
    for until, end in [*sorted(stops), (31, "finish")]:
        job(run, until, end, saves, lines)
    assert covered(run) == list(range(1, 32))
    for line in log_of(run):
        assert line["loss"] == line["step"] - (line["steps"] - 1) / 2
        assert line["samples"] == 8 * line["steps"]


def test_a_restart_says_what_was_lost_and_sets_those_lines_aside(run):
    job(run, 9)
    lost = sum(line["seconds"] for line in log_of(run) if line["step"] > 5)
    job(run, 12, "notice")
    job(run, 14, "finish")
    first, second, third = log_of(run, "start")
    assert "cause" not in first
    assert (second["cause"], second["after_step"], second["lost_steps"]) == ("error", 5, 4)
    assert second["lost_seconds"] == pytest.approx(lost)
    assert (third["cause"], third["after_step"], third["lost_steps"]) == ("notice", 12, 0)
    discarded = (run / "meter.discarded.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in discarded] == [6, 8, 9]


def test_a_line_that_a_kill_cut_short_does_no_harm(run):
    job(run, 8)
    *whole, last, _ = (run / "meter.jsonl").read_text().splitlines(keepends=True)
    (run / "meter.jsonl").write_text("".join(whole) + last[:20])
    job(run, 10, "finish")
    assert covered(run) == list(range(1, 11))
    assert log_of(run, "start")[1]["cause"] == "kill"


def test_the_log_comes_back_from_the_mirror_when_the_disk_is_lost(run, tmp_path):
    job(run, 7, "notice", mirror=tmp_path / "mirror")
    shutil.rmtree(run)
    job(run, 12, "finish", mirror=tmp_path / "mirror")
    assert covered(run) == covered(tmp_path / "mirror") == list(range(1, 13))
    assert log_of(run, "start")[1]["cause"] == "notice"


def test_loading_an_earlier_step_to_evaluate_it_leaves_the_log_alone(run):
    job(run, 10, "finish")
    before = (run / "meter.jsonl").read_text()
    with dlrt.CheckpointManager(run, dict(w=torch.ones(1)), meter=dlrt.Meter(run)) as checkpoints:
        checkpoints.restore(5)
    assert (run / "meter.jsonl").read_text() == before


def test_going_back_within_a_job_counts_as_lost_work(run):
    meter = dlrt.Meter(run, every_steps=1, progress=False)
    with dlrt.CheckpointManager(
        run, dict(w=torch.ones(1)), every_steps=4, meter=meter
    ) as checkpoints:
        for _ in range(6):
            checkpoints.step()
        checkpoints.restore()
        checkpoints.step()
    assert covered(run) == [1, 2, 3, 4, 5]
    assert [log_of(run, "start")[1][key] for key in ("cause", "lost_steps")] == ["rollback", 2]


class Slow:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(0.01)
        return index

    def state_dict(self):
        time.sleep(0.03)
        return dict(read=0)

    def load_state_dict(self, state):
        pass


def test_each_wait_is_counted_under_its_own_name(run):
    """Only lower bounds and sums, which hold on any host."""
    loader = dlrt.DataLoader(Slow(), 2)
    meter = dlrt.Meter(run, loader=loader, progress=False)
    with dlrt.CheckpointManager(run, dict(slow=Slow()), meter=meter) as checkpoints:
        for _ in range(2):
            for _ in loader:
                time.sleep(0.02)
                checkpoints.step()
            with checkpoints.evaluating() as saved:
                time.sleep(0.05)
                saved.record(accuracy=0.5)

    lines = log_of(run) + log_of(run, "finish")
    keys = "seconds", "data_wait_seconds", "stall_seconds", "evaluation_seconds", "samples"
    seconds, data, stall, evaluation, samples = (sum(x.get(k, 0) for x in lines) for k in keys)
    assert (data >= 0.08, stall >= 0.06, evaluation >= 0.1, samples) == (True, True, True, 8)
    assert seconds - data - stall - evaluation >= 0.079
    assert lines[0]["peak_host_bytes"] > 1e7
    assert [(x["after_step"], x["metrics"]) for x in log_of(run, "metrics")] == [
        (n, {"accuracy": 0.5}) for n in (2, 4)
    ]


def count_alone(run, steps, **options):
    with dlrt.Meter(run, **options) as meter:
        for step in steps:
            meter.record(loss=0.25, samples=3)
            meter.step(step)


def test_a_meter_with_no_manager_resumes_from_the_first_step_it_is_given(run, capfd):
    count_alone(run, range(1, 9), every_steps=2)
    count_alone(run, range(5, 11), every_steps=2)
    assert covered(run) == list(range(1, 11))
    shown = capfd.readouterr().err
    assert "resuming from step 4; 4 step(s)" in shown
    assert shown.splitlines()[-1].startswith("step 10  loss 0.25  ")
    assert "\r" not in shown


def test_on_a_terminal_the_line_is_drawn_in_place(run):
    near, far = pty.openpty()
    own = os.dup(2)
    os.dup2(far, 2)
    try:
        count_alone(run, range(1, 4), every_steps=1)
    finally:
        os.dup2(own, 2)
        os.close(far)
    shown = b""
    while not shown.endswith(b"\n"):
        shown += os.read(near, 4096)
    assert (shown.count(b"\rstep "), shown.count(b"\n")) == (3, 1)


def count_on_a_rank(run):
    count_alone(run / str(torch.distributed.get_rank()), [1, 2], every_steps=2)


def test_rank_0_logs_for_all(run):
    on_ranks(2, count_on_a_rank, run)
    assert [path.name for path in run.iterdir()] == ["0"]
    assert log_of(run / "0")[0]["samples"] == 12


def test_a_log_that_cannot_be_written_warns_once_and_stops_nothing(run):
    run.write_text("a file")
    with pytest.warns(UserWarning, match="continues without a log") as caught:
        count_alone(run, range(1, 5), every_steps=1, progress=False)
    assert len(caught) == 1


def test_misuse_is_named(run):
    meter = dlrt.Meter(run, progress=False)
    with pytest.raises(ValueError, match='"step" is reserved'):
        meter.record(step=1)
    with pytest.raises(ValueError, match="Take its mean"):
        meter.record(loss=torch.ones(2))
    with pytest.raises(TypeError, match="samples="):
        dlrt.Meter(run, loader=[])
    with dlrt.CheckpointManager(run, dict(w=torch.ones(1)), meter=meter) as checkpoints:
        checkpoints.step()
        with pytest.raises(RuntimeError, match=r"Remove the call to meter\.step\(\)"):
            meter.step(1)


def test_a_line_keeps_its_order_and_any_number_of_names(run):
    values = {f"name{i}": float(i) for i in range(100_000)}
    for step in (1, 2):
        with dlrt.Meter(run, every_steps=1, progress=False) as meter:
            meter.record(**values)
            meter.step(step)
    assert covered(run) == [1, 2]
    assert all(next(iter(x)) == "step" and values.items() <= x.items() for x in log_of(run))


def lengthen(log, size):
    """Puts a hole, which takes no space, before the log's lines."""
    text = log.read_bytes()
    with log.open("wb") as file:
        file.seek(size)
        file.write(b"\n" + text)


def test_a_resume_reads_only_the_end_of_a_log_of_any_length(run):
    count_alone(run, range(1, 9), every_steps=2, progress=False)
    log, hole = run / "meter.jsonl", 1 << 30
    lengthen(log, hole)
    count_alone(run, range(5, 11), every_steps=2, progress=False)
    with log.open("rb") as file:
        file.seek(hole + 1)
        end = file.read()
    log.write_bytes(end)
    assert covered(run) == list(range(1, 11))
    assert log_of(run, "start")[1]["lost_steps"] == 4


def test_a_job_that_has_been_replaced_leaves_a_long_log_alone(run):
    count_alone(run, [1], progress=False)
    lengthen(run / "meter.jsonl", 1 << 26)
    with dlrt.Meter(run, every_steps=1, progress=False) as old:
        old.step(2)
        count_alone(run, [2, 3], every_steps=1, progress=False)
        size = (run / "meter.jsonl").stat().st_size
        with pytest.warns(UserWarning, match="another job"):
            old.step(3)
    assert (run / "meter.jsonl").stat().st_size == size


def test_a_last_line_with_no_newline_is_kept(run):
    run.mkdir()
    (run / "meter.jsonl").write_text('{"step": 2, "steps": 2}')
    count_alone(run, [3], progress=False)
    assert covered(run) == [1, 2, 3]
