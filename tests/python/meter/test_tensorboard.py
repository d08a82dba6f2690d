import math
import shutil
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing import event_file_loader, plugin_event_accumulator
from tensorboard.util import tensor_util

import dlrt
from launching import on_ranks
from metered import job, killed_job


def reader(run):
    """What TensorBoard's server reads with. It keeps its place, as a running server does."""
    return plugin_event_accumulator.EventAccumulator(
        str(run / "tensorboard/meter"), size_guidance={"tensors": 0}
    )


def shown(accumulator, tag):
    events = accumulator.Reload().Tensors(tag)
    return [(each.step, tensor_util.make_ndarray(each.tensor_proto).item()) for each in events]


def stored(run, tag):
    """Every event in the files, with none dropped as outdated."""
    return [
        (event.step, value.simple_value)
        for file in sorted((run / "tensorboard/meter").iterdir())
        for event in event_file_loader.LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.tag == tag
    ]


def curve(*parts):
    """Each part is a job's first and last step that count, and its offset."""
    return [(n, n + offset) for first, last, offset in parts for n in range(first, last + 1)]


def test_recorded_evaluated_and_measured_values_are_curves(run):
    job(run, 10, tensorboard=True)
    accumulator = reader(run)
    assert shown(accumulator, "loss") == curve((1, 10, 0))
    assert shown(accumulator, "evaluated/accuracy") == [(5, 5), (10, 10)]
    assert [step for step, _ in shown(accumulator, "measured/samples_per_second")] == [
        *range(1, 11)
    ]
    assert accumulator.Tensors("loss")[0].wall_time == pytest.approx(run.stat().st_mtime, abs=600)


def test_after_a_kill_a_running_tensorboard_and_a_new_one_show_each_step_once(run):
    killed_job(run, 8, tensorboard=True)
    running = reader(run)
    assert shown(running, "loss") == curve((1, 8, 0))
    job(run, 7, offset=100, tensorboard=True)
    expected = curve((1, 5, 0), (6, 7, 100))
    assert shown(running, "loss") == shown(reader(run), "loss") == stored(run, "loss") == expected


def test_a_rollback_removes_the_later_steps_and_their_evaluations(run):
    job(run, 12, tensorboard=True)
    job(run, 8, restore=5, offset=100, tensorboard=True)
    assert stored(run, "loss") == curve((1, 5, 0), (6, 8, 100))
    assert stored(run, "evaluated/accuracy") == [(5, 5)]


def test_a_rollback_within_a_job_does_too(run):
    with dlrt.Meter(run, every_steps=1, progress=False, tensorboard=True) as meter:
        for loss, step in enumerate([1, 2, 3, 4, 2, 3]):
            meter.record(loss=loss)
            meter.step(step)
    assert stored(run, "loss") == [(1, 0), (2, 4), (3, 5)]


def test_the_whole_curve_comes_back_after_a_lost_disk(run, tmp_path):
    job(run, 7, "notice", mirror=tmp_path / "mirror", tensorboard=True)
    shutil.rmtree(run)
    job(run, 12, offset=100, mirror=tmp_path / "mirror", tensorboard=True)
    assert shown(reader(run), "loss") == stored(run, "loss") == curve((1, 7, 0), (8, 12, 100))


def test_an_older_file_that_comes_back_is_overridden_whatever_its_clock_said(run):
    job(run, 12, tensorboard=True)
    (file,) = (run / "tensorboard/meter").iterdir()
    old = file.rename(file.with_name("events.out.tfevents.9000000000.dlrt"))
    events = old.read_bytes()
    job(run, 8, restore=5, offset=100, tensorboard=True)
    old.write_bytes(events)
    assert shown(reader(run), "loss") == curve((1, 5, 0), (6, 8, 100))


def test_a_run_that_began_without_tensorboard_gets_its_earlier_steps(run):
    job(run, 7, "notice")
    assert not (run / "tensorboard").exists()
    job(run, 9, tensorboard=True)
    assert stored(run, "loss") == curve((1, 9, 0))


def test_metrics_that_come_late_or_again_are_in_order_and_once(run):
    meter = dlrt.Meter(run, progress=False, tensorboard=True)
    with dlrt.CheckpointManager(run, dict(w=torch.ones(1)), meter=meter) as checkpoints:
        first, second = checkpoints.save(1), checkpoints.save(2)
        second.record(accuracy=2)
        first.record(accuracy=1)
        second.record(accuracy=3)
    assert stored(run, "evaluated/accuracy") == [(1, 1), (2, 3)]


def test_long_names_large_steps_and_values_that_are_not_finite_are_read_back(run):
    name = "größe/" + "x" * 300
    with dlrt.Meter(run, progress=False, tensorboard=True) as meter:
        meter.record(**{name: -0.25, "loss": math.inf, "metrics": 1})
        meter.step(2**40)
    assert stored(run, name) == [(2**40, -0.25)]
    assert math.isnan(stored(run, "loss")[0][1])


def test_a_folder_that_cannot_be_written_warns_once_and_the_log_goes_on(run):
    run.mkdir()
    (run / "tensorboard").write_text("a file")
    with pytest.warns(UserWarning, match="no longer writes to TensorBoard") as caught:
        job(run, 4, tensorboard=True)
    assert len(caught) == 1
    assert '"step":4' in (run / "meter.jsonl").read_text()


def log_on_a_rank(run):
    with dlrt.Meter(run, progress=False, tensorboard=True) as meter:
        meter.record(rank=torch.distributed.get_rank())
        meter.step(1)


def test_only_rank_0_writes(run):
    on_ranks(2, log_on_a_rank, run)
    assert len(list((run / "tensorboard/meter").iterdir())) == 1
    assert stored(run, "rank") == [(1, 0)]


def test_writing_needs_no_other_package(run):
    script = (
        "import sys; sys.modules.update(tensorboard=None, wandb=None); import dlrt\n"
        "with dlrt.Meter(sys.argv[1], tensorboard=True) as m: m.record(loss=2); m.step(1)"
    )
    subprocess.run([sys.executable, "-c", script, run], check=True)
    assert stored(run, "loss") == [(1, 2)]


def test_a_path_in_place_of_true_is_refused(run):
    with pytest.raises(TypeError, match="go in tensorboard/meter"):
        dlrt.Meter(run, tensorboard="logs")
