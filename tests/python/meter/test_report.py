import html
import json
import re
import shutil
import subprocess
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlrt
from helpers import ROOT, command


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
    assert page.count('class="mark"') == page.count("<svg") == 16
    assert not re.search(r"<link|src=|href=|url\(", page)


def test_downtime_is_split_and_takes_in_what_a_first_step_costs_beyond_a_usual_one(run):
    def restart(step, down):
        times = dict(startup_seconds=20, restore_seconds=5, first_step_seconds=41)
        return dict(event="start", after_step=step, cause="notice", down_seconds=down, **times)

    lines = [*steps(10, 30), restart(30, 100), *steps(40, 40, seconds=50), restart(40, 12)]
    (summary,), page = report(write(run, lines))
    assert [each["downtime"] for each in summary["interruptions"]] == [
        dict(waiting=75, startup=20, restore=5, first_step=40),
        dict(waiting=0, startup=7, restore=5, first_step=0),
    ]
    assert summary["downtime"] == dict(waiting=75, startup=27, restore=10, first_step=40)
    assert (summary["seconds"]["down"], summary["seconds"]["compute"]) == (152, 40)
    assert "<th>Start-up</th>" in page.replace(' scope="col"', "")


def test_a_job_logs_how_long_its_start_its_restore_and_its_first_step_took(run, monkeypatch):
    class Slow:
        def state_dict(self):
            return {"a": 1}

        def load_state_dict(self, state):
            time.sleep(0.1)

    for _ in range(2):
        monkeypatch.setenv("DLRT_LAUNCH_TIME", str(time.time() - 1000))
        with dlrt.CheckpointManager(run, {"a": Slow()}, meter=dlrt.Meter(run)) as checkpoints:
            checkpoints.restore()
            time.sleep(0.2)
            checkpoints.step()
    lines = map(json.loads, (run / "meter.jsonl").read_text().splitlines())
    start = [line for line in lines if line.get("event") == "start"][-1]
    assert start["restore_seconds"] >= 0.1 and start["first_step_seconds"] >= 0.2
    assert 999.9 < start["startup_seconds"] < 1100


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
    assert len(page) < 100_000
    assert page.count('class="bad"') == 2  # On each scale.


def test_names_stay_text(tmp_path):
    name = "<img src=x onerror='a'>\"&"
    metrics = dict(event="metrics", after_step=5, metrics={name: 1})
    restart = dict(event="start", after_step=5, cause=name, command=[name])
    restart |= dict.fromkeys(("host", "working_directory", "slurm_job"), name)
    run = write(tmp_path / name, [*steps(10, 20, **{name: 2}), metrics, restart])
    _, page = report(run, run)
    assert "<img" not in page
    assert "&lt;img src=x" in page


def figure(page, title):
    (found,) = re.findall(f"<figure [^>]*><figcaption><b>{title}</b>.*?</figure>", page)
    return found


def plotted(page, title):
    hover = re.search('data-hover="(.*?)"', figure(page, title))[1]
    return json.loads(html.unescape(hover))["curves"][0]


@pytest.mark.parametrize("count", [10, 1001])
def test_the_charts_of_shares_end_at_the_headlines_figures(run, count):
    """Data takes 85% of each step, but the run is mostly down."""
    restart = dict(event="start", after_step=50, cause="kill", down_seconds=49 * count)
    end = dict(event="finish", seconds=count, evaluation_seconds=count)
    lines = steps(10, 10 * count, data_wait_seconds=8.5)
    (summary,), page = report(write(run, [*lines[:5], restart, *lines[5:], end]))
    assert "Waiting for data takes 14% of the time." in page
    waits = plotted(page, "Waiting for data, % of the time so far")
    assert waits[0][1] == 85
    assert waits[-1] == [10 * count, pytest.approx(100 * 8.5 / 60, rel=1e-5)]
    assert {value for _, value in plotted(page, "Waiting for data, ms per step")} == {850}
    assert summary["useful_share"] == pytest.approx(2.5 / 60)
    assert ">4% of the time was useful" in page
    assert plotted(page, "Useful, % of the time so far")[-1][1] == pytest.approx(250 / 60, rel=1e-5)


def test_each_job_has_its_time_place_steps_and_outcome(run):
    def start(time, step, host, **more):
        return dict(event="start", time=time, after_step=step, host=host, ranks=2, **more)

    first, second = dict(command=["train", "a b"]), dict(command=["train", "--lr=1"])
    lines = [
        start(86400, 0, "one", **first),
        *steps(10, 20, time=86420),
        start(86500, 20, "two", cause="kill", lost_steps=10, down_seconds=70, **first),
        dict(event="rollback", after_step=40, time=86520),
        start(86520, 20, "two", cause="rollback", lost_steps=20, down_seconds=0, **first),
        *steps(30, 30, time=86530),
        dict(event="stop", after_step=30, time=86531),
        start(86600, 30, "three", cause="notice", down_seconds=69, **second),
        *steps(40, 40, time=86610),
    ]
    (summary,), page = report(write(run, lines))
    keys = "started", "ended", "host", "first_step", "last_step", "status"
    assert [[job[key] for key in keys] for job in summary["jobs"]] == [
        [86400, 86430, "one", 0, 30, "killed"],
        [86500, 86531, "two", 20, 30, "preempted"],
        [86600, 86610, "three", 30, 40, "unfinished"],
    ]
    assert "<td>1970-01-02 00:01:40</td><td>31 s</td><td>two</td><td>2</td>" in page
    assert "at step 40, in 3 jobs from 1970-01-02 00:00:00 to 1970-01-02 00:03:30 UTC." in page
    assert "Jobs 1 to 2 ran:</p><pre>train &#x27;a b&#x27;</pre><p>Job 3 ran:" in page


def test_a_log_of_the_last_release_opens_and_goes_on(run):
    run.mkdir()
    shutil.copy(ROOT / "tests/python/meter/earlier_log.jsonl", run / "meter.jsonl")
    with dlrt.Meter(run, progress=False) as meter:
        meter.step(11)
    (summary,), page = report(run)
    assert [(job["status"], job["last_step"], job["host"] is None) for job in summary["jobs"]] == [
        ("failed", 8, True),
        ("finished", 10, True),
        ("finished", 11, False),
    ]
    assert page.count("<td>not recorded</td>") == 2


def evaluate(run, *results, **options):
    meter = dlrt.Meter(run, progress=False)
    with dlrt.CheckpointManager(run, dict(w=torch.ones(1)), meter=meter, **options) as checkpoints:
        for step, metrics in enumerate(results, checkpoints.restore() + 1):
            checkpoints.save(step).record(**metrics)


def best_of(summary):
    return [(each["metric"], each["step"], each["value"]) for each in summary["best"]]


def test_the_best_checkpoint_is_the_one_that_the_last_keep_best_would_restore(run):
    evaluate(run, dict(loss=1, odd=0), keep_best=dlrt.Best("loss"))
    rule = dlrt.Best("odd", "max")
    evaluate(run, *(dict(loss=2, odd=x) for x in (float("nan"), 7, 7, 3)), keep_best=rule)
    (summary,), page = report(run)
    assert best_of(summary) == [("odd", 3, 7)]
    assert dlrt.CheckpointManager(run, dict(w=torch.ones(1)), keep_best=rule).restore("best") == 3
    (path,) = run.glob("step-00000003.*[0-9]")
    assert f"<td>Highest odd</td><td>7</td><td>3</td><td>{path}</td>" in page


def test_without_keep_best_the_kept_checkpoints_are_ranked_by_each_name_that_tells(run):
    results = [(0, 9), (1, 1), (3, 5), (2, 2)]
    evaluate(run, *(dict(loss=loss, accuracy=score, odd=1) for loss, score in results), keep_last=3)
    assert best_of(report(run)[0][0]) == [("accuracy", 3, 5), ("loss", 2, 1)]


def test_a_best_checkpoint_that_only_the_mirror_has_is_named_there(run, tmp_path):
    mirror = tmp_path / "mirror"
    evaluate(run, dict(loss=1), dict(loss=2), keep_best=dlrt.Best("loss"), mirror=mirror)
    (path,) = run.glob("step-00000001.*[0-9]")
    shutil.rmtree(path)
    assert report(run)[0][0]["best"][0]["path"] == str(mirror / path.name)


@pytest.mark.slow
def test_a_report_of_a_mirror_on_s3_names_the_best_checkpoint_there(run, bucket):
    rule = dlrt.Best("odd", "min")
    evaluate(run, dict(odd=1), dict(odd=2), keep_best=rule, mirror=bucket)
    _, text, _ = command("report", bucket, "--out", run / "page.html", "--json")
    (best,) = json.loads(text)["runs"][0]["best"]
    assert best["path"].startswith(f"{bucket}/step-00000001.")


def test_the_log_scale_spaces_decades_evenly_and_leaves_out_zero(run):
    losses = [1000, 10, 0.1, 0]
    lines = [
        steps(n, n, loss=loss, debt=-1)[0] for n, loss in zip((10, 20, 30, 40), losses, strict=True)
    ]
    _, page = report(write(run, lines))
    drawing = figure(page, "loss").partition('<svg class="log"')[2]
    assert re.findall('class="y">(.*?)<', drawing) == ["0.1", "1", "10", "100", "1,000"]
    assert re.findall('cy="(.*?)"', drawing) == ["14.0", "109.0", "204.0"]
    assert "log scale" not in figure(page, "debt")


DRIVER = """<iframe src="page.html" width=900 height=900></iframe><script>onload = () => {
  const figure = frames[0].document.querySelector("figure"), seen = [];
  for (const _ of [1, 2]) {
    const svg = [...figure.querySelectorAll("svg")].find((each) => each.checkVisibility());
    const clientX = svg.querySelectorAll("circle")[seen.length + 1].getBoundingClientRect().x;
    svg.dispatchEvent(new PointerEvent("pointermove", {clientX}));
    const tip = figure.querySelector("output");
    seen.push(`${svg.classList}: ${tip.checkVisibility() && tip.textContent}`);
    figure.querySelector("input").click();
  }
  document.body.textContent = seen.join("; ");
}</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_the_pointer_shows_values_on_both_scales(run, tmp_path):
    report(write(run, [steps(n, n, loss=100 / n**2)[0] for n in (10, 20, 40, 50)]))
    (tmp_path / "driver.html").write_text(DRIVER)
    flags = (
        "headless no-sandbox allow-file-access-from-files disable-background-networking dump-dom"
    )
    browser = ["chromium", *(f"--{flag}" for flag in flags.split())]
    browser += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.check_output([*browser, tmp_path / "driver.html"], text=True, timeout=120)
    assert "linear: 0.25 at step 20; log: 0.0625 at step 40" in shown


KEYS = "step steps seconds samples stall_seconds loss event after_step cause lost_seconds metrics"
KEYS += " time down_seconds startup_seconds restore_seconds first_step_seconds host ranks command"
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
