import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import command


def steps(first, last, **more):
    line = dict(steps=10, seconds=10, samples=320, loss=1.5, peak_host_bytes=2**30)
    return [line | dict(step=step) | more for step in range(first, last + 1, 10)]


def write(run, lines):
    run.mkdir(exist_ok=True)
    (run / "meter.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run


def report(*runs):
    out = runs[0].parent / "page.html"
    code, text, errors = command("report", *runs, "--out", out, "--json")
    assert code == 0, errors
    return json.loads(text)["runs"], out.read_text()


def test_the_time_is_shared_out_and_the_largest_waste_comes_first(run):
    restart = dict(
        event="start", after_step=30, cause="kill", lost_steps=9, lost_seconds=9, down_seconds=31
    )
    lines = [
        *steps(10, 30, data_wait_seconds=5),
        restart,
        *steps(40, 60, stall_seconds=1),
        dict(event="finish"),
    ]
    (summary,), page = report(write(run, lines))
    assert summary["seconds"] == dict(
        compute=42, data_wait=15, stall=3, evaluation=0, lost=9, down=31
    )
    assert [each["use"] for each in summary["findings"]] == ["down", "data_wait", "lost"]
    assert (summary["status"], summary["samples_per_second"]) == ("finished", 32)
    assert "Waiting for data takes 15% of the time." in page
    assert page.count('class="mark"') == page.count("<svg") == 5
    assert not re.search(r"<script|<link|src=|href=|url\(", page)


def test_two_runs_are_compared(tmp_path):
    _, page = report(
        write(tmp_path / "a", steps(10, 50)), write(tmp_path / "b", steps(10, 90, seconds=4))
    )
    assert re.search(r"Samples per second</td><td>32</td><td>80</td><td>2.50", page)
    assert page.count('class="curve"') == 2 * page.count("<svg")


def test_a_long_log_gives_a_small_page_that_still_shows_a_nan(run):
    lines = steps(10, 200_000)
    lines[5000]["loss"] = None
    _, page = report(write(run, lines))
    assert len(page) < 50_000
    assert page.count('class="bad"') == 1


def test_names_stay_text(tmp_path):
    name = "<img src=x onerror='a'>\"&"
    metrics = dict(event="metrics", after_step=5, metrics={name: 1})
    restart = dict(event="start", after_step=5, cause=name)
    run = write(tmp_path / name, [*steps(10, 20, **{name: 2}), metrics, restart])
    _, page = report(run, run)
    assert "<img" not in page
    assert "&lt;img src=x" in page


KEYS = "step steps seconds samples stall_seconds loss event after_step cause lost_seconds metrics"
VALUES = (
    st.none()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.integers()
    | st.sampled_from(["start", "metrics", [], {"a": 1e308}])
)


@given(st.lists(st.dictionaries(st.sampled_from(KEYS.split()), VALUES), max_size=5))
def test_any_lines_give_a_page(tmp_path_factory, lines):
    _, page = report(write(tmp_path_factory.mktemp("any") / "run", [*steps(10, 10), *lines]))
    assert page.endswith("</html>\n")


@pytest.mark.parametrize(
    ("lines", "message"),
    [(None, "has no meter.jsonl. Train with"), ([dict(event="start")], "no steps yet")],
)
def test_a_run_with_nothing_to_show_is_refused(run, tmp_path, lines, message):
    code, _, errors = command(
        "report", write(run, lines) if lines else run, "--out", tmp_path / "page"
    )
    assert (code, message in errors, (tmp_path / "page").exists()) == (2, True, False)


def test_only_an_earlier_report_is_replaced(run):
    report(write(run, steps(10, 10)))
    report(run)
    before = (run / "meter.jsonl").read_text()
    code, _, errors = command("report", run, "--out", run / "meter.jsonl")
    assert (code, "is not a dlrt report" in errors, (run / "meter.jsonl").read_text()) == (
        2,
        True,
        before,
    )


def test_of_very_many_names_the_page_shows_the_shortest_and_the_json_all(run):
    names = {f"norm/{i}": i for i in range(20_000)}
    (summary,), page = report(write(run, steps(10, 20, **names)))
    assert len(summary["recorded"]) == 20_001
    assert "Last loss" in page and "200 shortest of 20,001" in page and "norm/19999" not in page


def test_a_log_has_no_size_limit(run):
    log = write(run, steps(10, 20)) / "meter.jsonl"
    with log.open("r+b") as file:
        file.seek(257 << 20)
        file.write(b"\n" + json.dumps(steps(30, 30)[0]).encode())
    assert report(run)[0][0]["step"] == 30
