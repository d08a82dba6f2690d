"""Against a fake of what W&B documents, and the real package offline. Never the service."""

import json
import random
import shutil
import struct
import sys
import types

import pytest
import torch

import dlrt
from metered import job


class Refusal(Exception):
    pass


class FakeRun:
    def __init__(self, rows, exit_codes):
        self.rows, self.exit_codes, self.is_finished = rows, exit_codes, False
        self.step = rows[-1][0] + 1 if rows else 0

    def log(self, values, step, commit):
        assert commit and not self.is_finished
        assert step >= self.step, "the service would drop this step"
        self.rows.append((step, dict(values)))
        self.step = step + 1

    def finish(self, exit_code=0):
        self.is_finished = True
        self.exit_codes.append(exit_code)


class FakeWandb:
    Error = Refusal
    Settings = types.SimpleNamespace(model_fields={"finish_timeout": None})

    def __init__(self):
        self.runs, self.exit_codes, self.can_rewind, self.failure = {}, [], True, None

    def init(
        self,
        *,
        id=None,
        name=None,
        project=None,
        settings=None,
        reinit=None,
        resume=None,
        resume_from=None,
    ):
        random.random()
        if self.failure:
            raise self.failure
        assert reinit == "create_new" and (resume == "allow") != bool(resume_from)
        self.named = project, name
        rows = self.runs.setdefault(id, [])
        if resume_from:
            if not self.can_rewind:
                raise Refusal("rewinding is not enabled")
            step = int(resume_from.removeprefix(f"{id}?_step="))
            rows[:] = [row for row in rows if row[0] <= step]
        return FakeRun(rows, self.exit_codes)

    def curve(self, name):
        (rows,) = self.runs.values()
        return [(step, values[name]) for step, values in rows if name in values]


@pytest.fixture
def service(monkeypatch):
    fake = FakeWandb()
    monkeypatch.setitem(sys.modules, "wandb", fake)
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    monkeypatch.delenv("WANDB_NAME", raising=False)
    return fake


def curve(*parts):
    return [(n, n + offset) for first, last, offset in parts for n in range(first, last + 1)]


def test_a_job_on_a_new_disk_continues_the_same_run(run, tmp_path, service):
    options = dict(mirror=tmp_path / "mirror", wandb=dict(project="mine"))
    job(run, 7, "notice", **options)
    shutil.rmtree(run)
    job(run, 12, offset=100, **options)
    assert service.curve("loss") == curve((1, 7, 0), (8, 12, 100))
    assert service.curve("evaluated/accuracy") == [(5, 5), (10, 110)]
    assert (service.named, service.exit_codes) == (("mine", "run"), [1, 0])


def test_each_run_has_its_own_id_unless_one_is_given(tmp_path, service, monkeypatch):
    job(tmp_path / "a", 1, wandb=True)
    job(tmp_path / "b", 1, wandb=True)
    monkeypatch.setenv("WANDB_RUN_ID", "variable")
    job(tmp_path / "c", 1, wandb=True)
    job(tmp_path / "d", 1, wandb=dict(id="option"))
    assert list(service.runs)[2:] == ["variable", "option"]


@pytest.mark.parametrize(("end", "restore", "until"), [("error", None, 9), ("finish", 5, 12)])
def test_lost_steps_and_a_rollback_rewind_the_run(run, service, end, restore, until):
    job(run, until, end, wandb=True)
    job(run, 8, restore=restore, offset=100, wandb=True)
    assert service.curve("loss") == curve((1, 5, 0), (6, 8, 100))
    assert service.curve("evaluated/accuracy") == [(5, 5)]


def test_a_rollback_within_a_job_rewinds_the_run(run, service):
    with dlrt.Meter(run, every_steps=1, progress=False, wandb=True) as meter:
        for loss, step in enumerate([1, 2, 3, 4, 2, 3]):
            meter.record(loss=loss)
            meter.step(step)
    assert service.curve("loss") == [(1, 0), (2, 4), (3, 5)]


def test_where_rewinding_is_refused_the_first_values_stay_and_no_step_comes_twice(run, service):
    service.can_rewind = False
    job(run, 9, "error", wandb=True)
    with pytest.warns(UserWarning, match="Up to step 9 it keeps the values") as caught:
        job(run, 12, offset=100, wandb=True)
    assert len(caught) == 1
    assert service.curve("loss") == curve((1, 9, 0), (10, 12, 100))


def test_steps_that_a_killed_job_had_not_uploaded_are_sent_from_the_log(run, service):
    job(run, 9, "error", wandb=True)
    del next(iter(service.runs.values()))[2:]
    job(run, 7, offset=100, wandb=True)
    assert service.curve("loss") == curve((1, 5, 0), (6, 7, 100))


def evaluate_at_4(run, notice_at):
    meter = dlrt.Meter(run, every_steps=1, progress=False, wandb=True)
    with (
        dlrt.SpotWatcher(signals=()) as watcher,
        dlrt.CheckpointManager(run, dict(w=torch.ones(1)), meter=meter, watcher=watcher) as manager,
    ):
        manager.every(4, lambda saved: saved.record(score=0.5))
        for step in range(manager.restore() + 1, 7):
            meter.record(loss=step)
            if step == notice_at:
                watcher.trigger()
            manager.step()


def test_an_evaluation_that_a_notice_put_off_joins_its_step(run, service):
    with pytest.raises(dlrt.Preempted):
        evaluate_at_4(run, notice_at=4)
    assert '"metrics"' not in (run / "meter.jsonl").read_text()
    evaluate_at_4(run, notice_at=None)
    assert service.curve("loss") == curve((1, 6, 0))
    assert service.curve("evaluated/score") == [(4, 0.5)]


def test_metrics_that_come_too_late_are_named_in_a_warning(run, service):
    meter = dlrt.Meter(run, progress=False, wandb=True)
    with dlrt.CheckpointManager(run, dict(w=torch.ones(1)), meter=meter) as checkpoints:
        first, _ = checkpoints.save(1), checkpoints.save(2)
        with pytest.warns(UserWarning, match="past step 1 .* evaluated/accuracy"):
            first.record(accuracy=1)


def test_an_outage_warns_once_and_the_next_job_fills_the_gap(run, service):
    service.failure = Refusal("no network")
    with pytest.warns(UserWarning, match="no longer writes to W&B.*no network") as caught:
        job(run, 4, "notice", wandb=True)
    assert len(caught) == 1
    service.failure = None
    job(run, 6, wandb=True)
    assert service.curve("loss") == curve((1, 6, 0))


def test_ctrl_c_while_wandb_starts_is_not_swallowed(run, service):
    service.failure = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        job(run, 4, wandb=True)


def test_pythons_generator_is_left_as_it_was(run, service):
    before = random.getstate()
    job(run, 2, wandb=True)
    assert random.getstate() == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ("mine", TypeError, "dict of arguments for wandb.init"),
        (dict(projekt="mine"), TypeError, "projekt"),
        (dict(resume="must"), ValueError, 'Remove "resume"'),
    ],
)
def test_bad_options_fail_at_construction(run, service, options, error, message):
    with pytest.raises(error, match=message):
        dlrt.Meter(run, wandb=options)


@pytest.mark.parametrize("module", [None, types.ModuleType("wandb")], ids=["absent", "a folder"])
def test_a_missing_package_is_named(run, monkeypatch, module):
    monkeypatch.setitem(sys.modules, "wandb", module)
    with pytest.raises(ModuleNotFoundError, match="pip install wandb"):
        dlrt.Meter(run, wandb=True)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    yield wandb
    wandb.teardown()


def offline_history(file):
    """The file is in LevelDB's log format, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts, rows = file.read_bytes(), 7, b"", []
    while at < len(data):
        if (left := -at % 32768) < 7:
            at += left
        length, kind = struct.unpack_from("<HB", data, at + 4)
        parts += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or the last part of one.
            items, parts = Record.FromString(parts).history.item, b""
            rows += [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}]
    return [row for row in rows if row]


def test_offline_the_newest_folder_has_the_whole_curve_under_the_same_id(run, tmp_path, offline):
    job(run, 9, "error", wandb=dict(project="mine", config=dict(lr=0.1)))
    job(run, 10, offset=100, wandb=dict(project="mine"))
    first, second = sorted(
        tmp_path.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns
    )
    assert first.name == second.name
    rows = offline_history(second)
    assert [(row["_step"], row["loss"]) for row in rows] == curve((1, 5, 0), (6, 10, 100))
    assert [row.get("evaluated/accuracy") for row in rows[4::5]] == [5, 110]


def test_the_scripts_own_run_is_left_alone(run, tmp_path, offline):
    with offline.init(id="own") as own:
        job(run, 3, wandb=True)
        assert offline.run is own
        own.log(dict(mine=1))
    (file,) = tmp_path.glob("wandb/offline-run-*/run-own.wandb")
    assert [(row["_step"], row["mine"]) for row in offline_history(file)] == [(0, 1)]


def test_disabled_mode_trains_with_no_warning_and_no_folder(run, tmp_path, offline):
    job(run, 9, "error", wandb=dict(mode="disabled"))
    job(run, 10, wandb=dict(mode="disabled"))
    assert not list(tmp_path.glob("wandb/*run-*"))
