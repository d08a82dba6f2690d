"""The S3 client against slow, silent and failing servers, and its process against the trainer's."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import uuid
import warnings
from urllib.parse import urlsplit

import pytest
import torch

import dlrt
import s3
from helpers import (
    ROOT,
    assert_same,
    command,
    eventually,
    fine_tuning_state,
    small_state,
    snapshot,
    train_and_save,
)
from launching import FULL_DRILL, on_ranks

pytestmark = pytest.mark.slow


def started(script, *args):
    words = [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_url_in_place_of_the_directory_resumes_on_an_empty_disk(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with dlrt.CheckpointManager(bucket, state := small_state()) as checkpoints:
        train_and_save(checkpoints, state, 2)
    shutil.rmtree(checkpoints.directory)
    with dlrt.CheckpointManager(bucket + "/", resumed := small_state()) as again:
        assert (again.restore(), again.directory) == (2, checkpoints.directory)
        again.step()
    assert_same(snapshot(resumed), snapshot(state))

    for key in s3.keys(bucket):
        s3.client().delete_object(**s3.at(f"{bucket}/{key}"))
    with pytest.raises(dlrt.CheckpointError, match="has been emptied"):
        dlrt.CheckpointManager(bucket, state).restore()
    shutil.rmtree(checkpoints.directory)
    with pytest.raises(ValueError, match="Leave out mirror="):
        dlrt.CheckpointManager(bucket, state, mirror=tmp_path)


def test_a_mirror_of_the_last_release_restores_from_s3_and_goes_on(run, bucket):
    for file in filter(os.path.isfile, (stored := ROOT / "tests/formats/mirror").rglob("*")):
        s3.put(f"{bucket}/{file.relative_to(stored)}", file.read_bytes())
    state = dict(x=dict(frozen=torch.ones(2**18), trained=torch.zeros(3)))
    warnings.filterwarnings("ignore", "(?s).*different set-up")
    with dlrt.CheckpointManager(run, state, mirror=bucket, keep_last=1) as checkpoints:
        assert checkpoints.restore() == 3 and state["x"]["trained"].tolist() == [3, 3, 3]
        checkpoints.step()
    assert checkpoints.steps() == [4] and command("verify", bucket)[0] == 0


def test_the_first_step_finds_a_missing_kms_permission(run, bucket, link):
    denied = s3.refusal(403, "AccessDenied", "not authorized to perform: kms:Decrypt")
    link.script = lambda head: denied if "partNumber=" in head else None
    with pytest.raises(
        dlrt.CheckpointError, match=r"cannot write to the mirror.*kms:GenerateDataKey"
    ):
        dlrt.CheckpointManager(run, small_state(), mirror=bucket).step()
    assert s3.unfinished(bucket) == []


@pytest.fixture
def role(link, server, monkeypatch):
    """The way to a metadata service on loopback, which has the only credentials."""
    keys = dict(AccessKeyId="owner", SecretAccessKey="dummy", Token="")
    server.put("iam/security-credentials/", "trainer")
    server.put(
        "iam/security-credentials/trainer",
        json.dumps(keys | {"Expiration": "2100-01-01T00:00:00Z"}),
    )
    with s3.Proxy(urlsplit(server.endpoint).port) as proxy:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", proxy.endpoint)
        for name in ("AWS_EC2_METADATA_DISABLED", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        yield proxy
        proxy.shutdown()


METADATA_FAILURES = {
    "throttled token": ("/api/token ", [s3.response(429)] * 3),
    "silent token": ("/api/token ", [s3.SILENCE]),
    "dropped role": ("/security-credentials/ ", [s3.RESET] * 3),
    "unavailable keys": ("/trainer ", [s3.response(503)] * 3),
}


@pytest.mark.parametrize("name", METADATA_FAILURES)
def test_credentials_arrive_though_the_metadata_service_fails_at_first(name, run, bucket, role):
    path, failures = METADATA_FAILURES[name]
    left = list(failures)
    role.script = lambda head: left.pop() if left and path in head else None
    with dlrt.CheckpointManager(run, dict(w=torch.ones(3)), mirror=bucket) as checkpoints:
        checkpoints.restore()
        checkpoints.step()
    assert not left and command("verify", bucket)[0] == 0


def test_requests_are_signed_for_the_buckets_own_region(run, bucket, link, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    heads = []

    def script(head):
        heads.append(head)
        return (
            s3.response(403, x_amz_bucket_region="eu-west-3") if head.startswith("HEAD") else None
        )

    link.script = script
    with dlrt.CheckpointManager(run, small_state(), mirror=bucket) as checkpoints:
        checkpoints.step()
    assert "/ap-south-1/s3/" in heads[0] and any("model.safetensors" in head for head in heads)
    assert all("/eu-west-3/s3/" in head for head in heads[1:])


def test_a_silent_server_holds_up_no_step(run, bucket, link):
    checkpoints = dlrt.CheckpointManager(run, small_state(), mirror=bucket)
    checkpoints.restore()
    held = []
    link.script = lambda head: held.append(head) or s3.SILENCE if ".generation-" in head else None
    warnings.simplefilter("ignore")
    checkpoints.step()
    checkpoints.save().wait()
    assert not s3.keys(bucket), "the step waited until the claim had gone through"
    eventually(lambda: len(held) > 1, 60)  # The claim is tried again in the background.
    link.restart()
    checkpoints.close()
    assert command("verify", bucket)[0] == 0


@pytest.mark.parametrize("call", ["restore()", "wait()"])
def test_ctrl_c_ends_a_wait_for_a_silent_server(call, run, bucket, link):
    silenced, part = [], "list-type" if call == "restore()" else "safetensors"
    link.script = lambda head: silenced.append(head) or s3.SILENCE if part in head else None
    script = f"""
        import os, sys, dlrt, torch
        checkpoints = dlrt.CheckpointManager(sys.argv[1], dict(w=torch.ones(9)), mirror=sys.argv[2])
        try:
            {"checkpoints.save()" if call == "wait()" else ""}
            checkpoints.{call}
        except KeyboardInterrupt:
            sys.exit(42)
    """
    with started(script, run, bucket) as process:
        eventually(lambda: silenced, 100)
        process.send_signal(signal.SIGINT)
        assert process.wait(15) == 42, process.stderr.read()


def test_the_client_dies_with_the_trainer_though_its_forks_live(run, bucket):
    script = """
        import os, sys, time, dlrt
        dlrt.CheckpointManager(sys.argv[1], {}, mirror=sys.argv[2]).restore()
        print(child := os.fork() or time.sleep(100), flush=True)
        time.sleep(100)
    """
    with started(script, run, bucket) as process:
        fork = int(process.stdout.readline())
        (client,) = s3.clients_of(process.pid)
        process.kill()
        try:
            eventually(lambda: not dlrt._C.is_running(client))
        finally:
            os.kill(fork, signal.SIGKILL)


def test_a_job_aborts_only_its_runs_abandoned_uploads(run, bucket):
    others = ["notes/big.bin", "sub/step-00000001.1.1/model.safetensors"]
    for key in ["step-00000001.1.1/model.safetensors", *others]:
        s3.client().create_multipart_upload(**s3.at(f"{bucket}/{key}"))
    with dlrt.CheckpointManager(run, small_state(), mirror=bucket) as checkpoints:
        checkpoints.step()
    assert sorted(s3.unfinished(bucket)) == others


@pytest.mark.parametrize("may_delete", [True, False])
def test_pruning_frees_a_versioned_bucket_or_says_why_not(may_delete, run, link):
    client, name = s3.client(), uuid.uuid4().hex
    client.create_bucket(Bucket=name)
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    if not may_delete:
        link.script = lambda head: s3.refusal(403, "AccessDenied") if "versions" in head else None
    state, meter = small_state(), dlrt.Meter(run, every_steps=1, progress=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with dlrt.CheckpointManager(
            run, state, mirror=f"s3://{name}/a", keep_last=1, meter=meter
        ) as checkpoints:
            for _ in range(8):
                train_and_save(checkpoints, state, 1)
                checkpoints.wait()
    link.mend()
    stored = [each["Key"] for each in client.list_object_versions(Bucket=name)["Versions"]]
    assert sum(key.endswith("model.safetensors") for key in stored) == (1 if may_delete else 8)
    assert (stored.count("a/meter.jsonl") < 5) == may_delete
    report = command("report", f"s3://{name}/a", "--json", "--out", run / "report.html")[1]
    assert json.loads(report)["runs"][0]["status"] == "finished"
    assert sum("keeps versions" in str(each.message) for each in caught) == (0 if may_delete else 1)


def test_a_listing_of_several_pages_is_read_whole(bucket, tmp_path):
    from dlrt._storage.s3 import delete_scratch, open_url

    client, prefix = open_url(bucket)
    client.upload({f"{prefix}/{number}": b"x" for number in range(1100)})
    assert command("stage", bucket, tmp_path)[0] == 0 and len(list(tmp_path.glob("[0-9]*"))) == 1100
    delete_scratch(bucket)
    assert s3.keys(bucket) == []


def train_through_faults(variables, folder, bucket):
    """Each rank is a node with its own disk. It saves until the test has run out of faults."""
    os.environ.update(variables)
    warnings.simplefilter("ignore")
    rank = torch.distributed.get_rank()

    def new_state(seed):
        large = dlrt.PerRank(torch.full((2**22 + 9,), float(seed + rank)))  # It goes in parts.
        return fine_tuning_state(seed) | dict(large=large)

    def is_over():
        flag = torch.tensor(int((folder / "over").exists()))
        torch.distributed.broadcast(flag, 0)
        return flag.item()

    state = new_state(0)
    with dlrt.CheckpointManager(folder / str(rank), state, mirror=bucket, keep_last=1) as manager:
        manager.restore()
        (folder / f"{os.getpid()}.pid").touch()
        torch.distributed.barrier()
        while not is_over():
            state["large"].value.add_(1)
            train_and_save(manager, state, 1)
        train_and_save(manager, state, 1)  # The last fault may have hit the last clean-up.
    resumed = new_state(5)
    with dlrt.CheckpointManager(folder / f"new-{rank}", resumed, mirror=bucket) as again:
        assert again.restore() == manager.current_step
    assert torch.equal(resumed["large"].value, state["large"].value)
    assert_same(resumed["model"].state_dict(), state["model"].state_dict())


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("seed", range(10 if FULL_DRILL else 1))
def test_seeded_faults_lose_no_save_and_leave_no_parts(seed, nodes, bucket, link, tmp_path):
    chance, faults = random.Random(seed), []
    answers = [s3.RESET, s3.refusal(503, "SlowDown"), s3.refusal(400, "ExpiredToken"), "kill"]

    def script(head):
        trainers = sorted(int(file.stem) for file in tmp_path.glob("*.pid"))
        if len(trainers) < nodes or len(faults) >= 12 or chance.random() > 0.15:
            return None
        faults.append(answer := answers[len(faults) % len(answers)])
        for client in s3.clients_of(chance.choice(trainers)) if answer == "kill" else ():
            os.kill(client, signal.SIGKILL)
        if len(faults) >= 12:
            (tmp_path / "over").touch()
        return s3.RESET if answer == "kill" else answer

    link.script = script
    on_ranks(nodes, train_through_faults, s3.variables(link.endpoint), tmp_path, bucket)
    assert command("verify", bucket)[0] == 0 and s3.unfinished(bucket) == []


def test_one_large_tensor_keeps_many_slow_connections_busy(run, bucket, link, tmp_path):
    """At S3's own pace a test needs a large tensor, or else the two cores are the limit."""
    state = dict(w=torch.randn(2**28 if FULL_DRILL else 2**25))
    with dlrt.CheckpointManager(run, state, mirror=bucket) as checkpoints:
        checkpoints.step()
        link.delay, link.rate, link.transfers = 0.03, 50e6 if FULL_DRILL else 5e6, []
    uploading = link.mean_busy_connections()
    restored = dict(w=torch.empty_like(state["w"]))
    dlrt.CheckpointManager(tmp_path / "new", restored, mirror=bucket).restore()
    downloading = link.mean_busy_connections()
    print(f"connections: {uploading:.1f} up, {downloading:.1f} down")
    assert torch.equal(restored["w"], state["w"])
    assert min(uploading, downloading) >= (8 if FULL_DRILL else 3)


def test_load_of_one_tensor_fetches_only_its_bytes(run, bucket, link):
    state = {name: torch.randn(2**20) for name in "abc"}
    with dlrt.CheckpointManager(run, dict(w=state), mirror=bucket) as checkpoints:
        checkpoints.step()
    before = link.received
    assert torch.equal(dlrt.load(bucket, only="w/b")["w"]["b"], state["b"])
    assert 2**22 < link.received - before < 1.1 * 2**22


def upload_with_the_disk_spoiled(run, bucket):
    """The disk's copy is damaged before the upload may end, so only memory has the right bytes."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    state = dict(w=dlrt.PerRank(torch.full((2**22,), float(rank))))
    with dlrt.CheckpointManager(run, state, mirror=bucket, max_steps=2) as checkpoints:
        checkpoints.step()
        checkpoints.wait()
        saved = checkpoints.save(2)
        saved.wait()
        for file in saved.path.glob("*.safetensors") if rank == 0 else ():
            os.truncate(file, 0)
        (run / "spoiled").touch()


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_rank_uploads_from_memory_and_reads_no_file_back(ranks, run, bucket, link):
    def hold(head):
        if "safetensors" in head:
            eventually((run / "spoiled").exists, 60)

    link.script = hold
    if ranks == 1:
        upload_with_the_disk_spoiled(run, bucket)
    else:
        variables = s3.variables(link.endpoint)
        on_ranks(ranks, with_variables, variables, run, bucket)
    assert command("verify", bucket)[0] == 0


def with_variables(variables, run, bucket):
    os.environ.update(variables)
    upload_with_the_disk_spoiled(run, bucket)


def test_a_save_takes_its_memory_back_from_an_upload_that_hangs(run, bucket, link):
    state, held = dict(w=torch.zeros(2**25)), []
    with dlrt.CheckpointManager(run, state, mirror=bucket, keep_last=1) as checkpoints:
        checkpoints.step()
        checkpoints.wait()
        link.script = lambda head: held.append(head) or s3.SILENCE if "uploads" in head else None
        for step in range(2, 5):
            state["w"] += 1
            checkpoints.save(step).wait()
            eventually(lambda: held)
        assert not any("manifest" in key for key in s3.keys(bucket))
        link.restart()
        warnings.simplefilter("ignore")
    assert dlrt.load(bucket)["w"].unique().tolist() == [3]
