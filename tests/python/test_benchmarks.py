import contextlib
import io
import re

import pytest

import s3
from dlrt._cli import main
from helpers import command
from launching import dlrt_command, on_ranks

pytestmark = pytest.mark.slow


def test_the_checkpoint_benchmark_reports_every_peer_and_cleans_up(tmp_path):
    sizes = ["--mib", 8, "--rounds", 1, "--tensors", 64]
    output = dlrt_command("bench", "checkpoint", "--dir", tmp_path, *sizes)
    for row in ("dlrt", "torch.save", "safetensors", "DCP save", "DCP async_save", "64 tensors"):
        assert re.search(rf"^{row} +\d", output, re.MULTILINE), output
    assert not any(tmp_path.iterdir())


def test_the_loader_benchmark_reports_every_target():
    output = dlrt_command("bench", "loader", "--seconds", 0.001, "--rounds", 1)
    assert len(re.findall(r" target [\d.]+x: (met|MISSED)|DALI is not", output)) == 13, output


def test_the_streaming_benchmark_reports_every_target_and_cleans_up(bucket):
    output = bench("loader", "--stream", bucket, "--seconds", 0.001, "--rounds", 1)
    assert len(re.findall(r" target [\d.]+x: (met|MISSED)| is not installed", output)) == 4, output
    assert "All of them" in output and not s3.keys(bucket)


def bench(*args):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["bench", *map(str, args)]) == 0
    return output.getvalue()


def test_the_mirror_benchmark_reports_every_target_and_cleans_up(tmp_path):
    code, output, _ = command(
        "bench", "mirror", tmp_path, "--dir", tmp_path, "--mib=32", "--rounds=1"
    )
    assert code == 0 and "6%: met" in output
    assert re.findall(r"target ([\d.]+)x: (?:met|MISSED)", output) == ["5", "1.1", "1.25"]
    assert not any(tmp_path.iterdir())


def test_the_trainers_benchmark_reports_both_targets_and_cleans_up(tmp_path):
    code, output, _ = command("bench", "trainers", "--dir", tmp_path, "--mib=8", "--rounds=1")
    assert code == 0 and len(re.findall(r"target 0.2x: (met|MISSED)", output)) == 2
    assert not any(tmp_path.iterdir())


def test_the_checkpoint_benchmark_on_two_ranks_reports_both_targets_and_cleans_up(tmp_path):
    sizes = ["--mib", 8, "--rounds", 1]
    output, silent = on_ranks(2, bench, "checkpoint", "--dir", tmp_path, *sizes, init=False)
    assert re.findall(r"^(\w+): \d+ MiB on 2 ranks", output, re.MULTILINE) == ["DDP", "FSDP2"]
    assert len(re.findall(r" target [\d.]+x: (met|MISSED)", output)) == 4, output
    assert not silent and not any(tmp_path.iterdir())


def test_bus_bandwidth_on_three_ranks_is_four_thirds_of_the_bytes_a_second():
    output = on_ranks(3, bench, "allreduce", "--mib", 1, "--rounds", 1, init=False)[0]
    rows = [list(map(float, line.split())) for line in output.splitlines()[2:]]
    assert [row[0] for row in rows] == [1024 * 4**i for i in range(6)]
    for size, microseconds, algorithm, bus in rows:
        assert algorithm == pytest.approx(size / microseconds / 1000, rel=0.01)
        assert bus == pytest.approx(algorithm * 4 / 3, rel=0.01)


def test_the_step_benchmark_reports_every_target_and_less_memory_for_a_lower_precision():
    code, output, _ = command(
        "bench", "step", "--device=cpu", "--seconds=0.001", "--rounds=1", "--no-compile"
    )
    assert code == 0 and len(re.findall(r" target [\d.]+x: (met|MISSED)", output)) == 4, output
    peaks = dict(re.findall(r"^  (\w+) +[\d.]+ +[\d.]+x +([\d.]+)$", output, re.MULTILINE))
    assert list(peaks) == ["fp32", "bf16", "fp16"]
    assert 0 < float(peaks["bf16"]) < float(peaks["fp32"])
