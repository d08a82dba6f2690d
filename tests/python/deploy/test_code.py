import io
import os
import subprocess
import tarfile

import pytest
import torch

import dlrt
from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws import code

KEY = "-----BEGIN OPENSSH PRIVATE" + " KEY-----\nb3BlbnNzaC1rZXktdjEAAAAA\n"


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def sent(folder):
    code.select(folder).write(stream := io.BytesIO())
    stream.seek(0)
    with tarfile.open(fileobj=stream) as archive:
        return {each.name: each for each in archive}


@pytest.mark.parametrize("place", ["a repository", "no repository", "an ignored folder"])
def test_what_git_ignores_stays_behind(tmp_path, place):
    kept = {".gitignore": "data/\n*.pt\n!small.pt\n", "a b/é.py": "", "small.pt": ""}
    kept |= {"sub/.gitignore": "x\n", "x": "", os.fsdecode(b"\xff"): ""}
    folder = make(tmp_path / "p", kept | {"data/a": "", "big.pt": "", "sub/x": ""})
    if place == "a repository":
        git(folder, "init")
    elif place == "an ignored folder":
        git(make(tmp_path, {".gitignore": "p/\n"}), "init")
    assert sent(folder).keys() == kept.keys()
    assert code.ignored(folder) == ["big.pt", "data/", "sub/x"]


def test_a_tracked_file_is_sent_as_it_is_now_and_so_is_a_nested_repository(tmp_path):
    make(tmp_path, {".gitignore": "*.txt\n", "a.txt": "", "gone.py": "", "lib/b.py": ""})
    git(tmp_path / "lib", "init")
    git(tmp_path, "init")
    git(tmp_path, "add", "--force", "a.txt", "gone.py")
    (tmp_path / "gone.py").unlink()
    (tmp_path / "a.txt").write_text("new")
    (tmp_path / "a.txt").chmod(0o700)
    members = sent(tmp_path)
    assert members.keys() == {".gitignore", "a.txt", "lib/b.py"}
    assert (members["a.txt"].size, members["a.txt"].mode) == (3, 0o744)


def test_secrets_stay_behind_even_if_git_tracks_them(tmp_path):
    secrets = dict.fromkeys([".env", "a/.env.local", "prod.env", ".aws/config", "TLS.KEY"], "")
    secrets |= {"id_ed25519": KEY, "my.pem": KEY, "gcp.json": KEY.replace("\n", "\\n")}
    secrets |= {"settings.ini": f"aws_secret_access_key = {'z1' * 20}\n"}
    secret = "aB3" * 13 + "/"
    secrets |= {"sts.json": f'{{"SecretAccessKey": "{secret}"}}', "token.txt": "hf_" + "aB" * 17}
    secrets |= {"keys.csv": f"Access key ID,Secret access key\nAKIA{'Q' * 16},{secret}\n"}
    secrets |= {"a.ipynb": f'"os.environ[\\"AWS_SECRET_ACCESS_KEY\\"] = \\"{secret}\\""'}
    (tmp_path / "a.ps1").write_text(f'$env:AWS_SECRET_ACCESS_KEY="{secret}"', "utf-16")
    harmless = {"peptides.txt": f"AKIA{'Q' * 16}\n{'MKV' * 13}L\n"} | {
        "env.py": "",
        "keys.py": 'KEY = "BEGIN PRIVATE KEY"',
        "ca.pem": "-----BEGIN CERT",
    }
    git(make(tmp_path, secrets | harmless), "init")
    git(tmp_path, "add", "--force", ".")
    assert sent(tmp_path).keys() == harmless.keys()
    assert {str(name) for name, _ in code.select(tmp_path).left_out} == {*secrets, "a.ps1"}


def test_links_stay_inside_and_environments_stay_behind(tmp_path):
    folder = make(tmp_path / "p", {"a/b.py": "", "v/pyvenv.cfg": "", "v/lib/x.py": ""})
    (folder / "in").symlink_to(folder / "a")
    (folder / "out").symlink_to(make(tmp_path, {"private": "x"}) / "private")
    members = sent(folder)
    assert members.keys() == {"a/b.py", "in"} and members["in"].linkname == "a"


def test_a_folder_with_a_dataset_in_it_is_refused_at_once(tmp_path):
    with (tmp_path / "data.bin").open("wb") as file:
        file.truncate(code.MAX_BYTES + 1)
    with pytest.raises(Refusal, match=r"such as data\.bin"):
        code.select(tmp_path)


def test_in_a_submitted_job_each_run_has_a_mirror_unless_it_names_one(tmp_path, monkeypatch):
    (job := tmp_path / "job").mkdir()
    monkeypatch.setenv("DLRT_MIRROR", str(tmp_path / "m"))
    monkeypatch.setenv("DLRT_JOB_DIR", str(job))
    monkeypatch.chdir(make(job / "src", {"a": ""}))
    runs = {"../runs/a/": "m/runs/a", "b": "m/src/b", tmp_path / "far": f"m{tmp_path}/far"}
    for directory, mirror in (*((each, None) for each in runs), ("c", tmp_path / "own")):
        with dlrt.CheckpointManager(directory, {"x": torch.ones(1)}, mirror=mirror) as checkpoints:
            checkpoints.step()
    found = {str(each.parent.relative_to(tmp_path)) for each in tmp_path.glob("[mo]*/**/step-*1")}
    assert found == {*runs.values(), "own"}
