import json
import random

import pytest

from _dlrt_tools import host
from helpers import ROOT, command
from launching import dlrt_command

pytestmark = pytest.mark.slow

STORED = ROOT / "tests/formats/baseline"


def made_up(seed, speed=1.0, **settings):
    """Each round is off by about 10%, and the whole baseline by up to 7%."""
    chance = random.Random(seed)
    level = speed * chance.uniform(0.93, 1.07)
    rounds = [100 * level * chance.lognormvariate(0, 0.1) for _ in range(7)]
    return {
        "dlrt_baseline": 1,
        "settings": settings,
        "measures": {"m": {"unit": "x/s", "rounds": rounds}},
    }


def compare(tmp_path, *baselines):
    for name, baseline in zip("ab", baselines, strict=True):
        (tmp_path / name).write_text(
            baseline if isinstance(baseline, str) else json.dumps(baseline)
        )
    return command("bench", "compare", tmp_path / "a", tmp_path / "b")


def test_a_baseline_is_saved_and_equals_itself(tmp_path):
    saved = tmp_path / "a.json"
    out = dlrt_command("bench", "--seconds", 0.1, "--mib", 8, "--dir", tmp_path, "--save", saved)
    kinds = {name.replace(",", "").split()[0] for name in json.loads(saved.read_text())["measures"]}
    assert kinds - {"copy"} == {
        "matrix",
        "disk",
        "loader",
        "checkpoint",
        "transformer",
        "all-reduce",
    }
    assert "threads" in out and list(tmp_path.iterdir()) == [saved]
    assert command("bench", "compare", saved, saved)[1].endswith(
        "Nothing changed by more than the noise.\nNo setting differs.\n"
    )
    code, _, errors = command("bench", "--save", saved)
    assert code == 2 and "exists" in errors


def test_two_real_baselines_of_an_unchanged_host_show_no_change():
    out = command("bench", "compare", STORED / "first.json", STORED / "again.json")[1]
    assert out.endswith("Nothing changed by more than the noise.\nNo setting differs.\n")


def test_a_real_baseline_on_half_the_threads_is_slower_for_that_cause():
    out = command("bench", "compare", STORED / "first.json", STORED / "one-thread.json")[1]
    assert any(
        line.startswith("matrix multiply, fp32") and line.endswith("SLOWER")
        for line in out.splitlines()
    )
    assert out.endswith("is the likely cause: threads went from 2 to 1.\n")


@pytest.mark.parametrize(("speed", "moved"), [(1, False), (0.5, True), (2, True)])
def test_noise_is_told_from_a_change(speed, moved):
    for seed in range(0, 80, 2):
        found = host.ask("compare", first=made_up(seed), second=made_up(seed + 1, speed))
        assert found["measures"][0]["moved"] == moved, seed


def test_it_warns_when_several_settings_differ(tmp_path):
    out = compare(tmp_path, made_up(0, threads=2), made_up(1, 0.5, threads=1, NCCL_ALGO="Ring"))[1]
    assert "Warning: 2 settings differ" in out and "NCCL_ALGO went from unset to Ring" in out
    assert "likely cause" not in out


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("", "is not a baseline"),
        ("[1]", "is not a baseline"),
        ({"dlrt_baseline": 2}, "Upgrade dlrt"),
        ({"dlrt_baseline": 1}, "is damaged"),
        (made_up(0, 0), "is damaged"),
    ],
)
def test_a_file_that_is_no_sound_baseline_is_refused(tmp_path, other, message):
    code, _, errors = compare(tmp_path, made_up(0), other)
    assert code == 2 and message in errors
