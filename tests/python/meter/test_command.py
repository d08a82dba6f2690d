import json
import os
import socket
import subprocess
import sys

import pytest

from helpers import command

SECRET = "s3cr3tVALUE"

# Arguments, and what the log has in their place.
MASKED = [
    ([f"--token={SECRET}"], ["--token=***"]),
    (["--password", SECRET], ["--password", "***"]),
    (["--db-passwd", f"-{SECRET}"], ["--db-passwd", "***"]),
    (["--hubToken", SECRET], ["--hubToken", "***"]),
    ([f"+logger.api_key={SECRET} and more"], ["+logger.api_key=***"]),
    (["HUB.SECRET", SECRET], ["HUB.SECRET", "***"]),
    (["--auth", "token", "--lr"], ["--auth", "***", "--lr"]),
    (["basic_auth", "--key", SECRET], ["basic_auth", "--key", "***"]),
    (["key", "-password", SECRET], ["key", "***", "***"]),
    ([f"PGPASSWORD={SECRET}"], ["PGPASSWORD=***"]),
    ([f"--db=postgres://me:{SECRET}@db:5432/a"], ["--db=postgres://***@db:5432/a"]),
    ([f"https://{SECRET}@example.com/a.git"], ["https://***@example.com/a.git"]),
    ([f"s3://id:a/{SECRET}@b?c@bucket/data"], ["s3://***@bucket/data"]),
    ([f"me:{SECRET}@db"], ["me:***@db"]),
    ([f"https://example.com/a?x=1&y={SECRET}"], ["https://example.com/a?***"]),
    ([f'{{"lr": 1, "api_key": "{SECRET}"}}'], ['{"lr": 1, "api_key":***']),
    ([f"upload --password '{SECRET}' now"], ["upload --password '***"]),
    (["-H", f"Authorization: Bearer {SECRET}"], ["-H", "Authorization:***"]),
    (["-t", f"hf_{SECRET}{SECRET}"], ["-t", "***"]),
    (["-p", "x-from-the-environment"], ["-p", "x-***"]),
]
KEPT = [
    *("--max-tokens", "512", "--tokenizer=gpt2", "--use-auth-token", "--keyframes", "3", ""),
    *("hf://datasets/a/b@main", "s3://bucket/shard-??.tar", "hf_datasets_cache_folder", "é"),
]


def start_line(run, *arguments):
    script = run.parent / "train.py"
    script.write_text(f"import dlrt\nwith dlrt.Meter({str(run)!r}) as meter: meter.step(1)")
    variables = dict(MY_TOKEN="from-the-environment", SLURM_JOB_ID="77", PWD=str(run.parent))
    subprocess.run(
        [sys.executable, script, *arguments], cwd=run.parent, env=os.environ | variables, check=True
    )
    return json.loads((run / "meter.jsonl").read_text().splitlines()[0])


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    run = tmp_path_factory.mktemp("command") / "run"
    return run, start_line(run, *KEPT, *(word for words, _ in MASKED for word in words))


def test_secrets_are_masked_and_the_rest_is_kept(logged):
    run, line = logged
    expected = [sys.executable, str(run.parent / "train.py"), *KEPT]
    assert line["command"] == expected + [word for _, words in MASKED for word in words]


def test_the_report_says_where_the_job_ran_and_shows_no_secret(logged):
    run, line = logged
    assert (line["host"], line["ranks"]) == (socket.gethostname(), 1)
    _, facts, _ = command("report", run, "--out", run / "page.html", "--json")
    page = (run / "page.html").read_text()
    assert f"{socket.gethostname()} (SLURM job 77)" in page
    assert f"<code>{run.parent}</code>" in page and "--max-tokens 512" in page
    assert SECRET not in page + facts + (run / "meter.jsonl").read_text()


def test_a_very_long_command_is_cut_and_any_bytes_are_logged(run):
    words = start_line(run, b"\xff", *["shard.tar"] * 5000)["command"]
    assert (words[2], words[-1]) == ("\ufffd", "...")
    assert 500 < len(words) < 1000
