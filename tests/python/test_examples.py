import re
import runpy
import shutil
import signal
import sys
import warnings

import pytest

import dlrt
import example_data
import s3
from helpers import ROOT
from launching import FULL_DRILL, dlrt_command, long_form, on_ranks, torchrun

pytestmark = pytest.mark.slow

COUNTS = (10, 5) if FULL_DRILL else (1, 1)


@pytest.fixture(scope="module")
def mnist(tmp_path_factory):
    return example_data.mnist(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return example_data.text(tmp_path_factory.mktemp("data"))


def drilled(measure, kills, notices, script, *args, launcher=(), drill=()):
    counts = ["--kills", kills, "--notices", notices, "--seed", 0]
    command = [sys.executable, ROOT / "examples" / script, "--checkpoints", "{dir}", *args]
    output = dlrt_command("drill", *counts, *drill, "--", *launcher, *command)
    straight, interrupted = re.findall(rf"{measure} ([\d.]+)", output)
    assert straight == interrupted
    return float(straight)


@long_form
@pytest.mark.parametrize("options", ["--dtype fp32", "--dtype bf16", "--dtype fp16 --batch 96"])
def test_mnist_reaches_96_percent_under_a_drill(mnist, options):
    assert drilled("accuracy", *COUNTS, "mnist.py", mnist, *options.split()) >= 96


@pytest.mark.parametrize("kind", ["directory", pytest.param("s3", marks=long_form)])
@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=long_form)])
def test_mnist_ends_on_the_same_bits_when_each_interruption_takes_the_disk(
    request, mnist, nodes, kind
):
    drill = [
        "--lose-disk",
        *(["--mirror", request.getfixturevalue("bucket")] if kind == "s3" else []),
    ]
    options = [mnist, "--mirror", "{mirror}", "--epochs", 3 if FULL_DRILL else 2]
    launcher = []
    if nodes == 1:
        options += ["--dtype", "fp16", "--batch", 96]
    else:
        launcher += ["env", "CUDA_VISIBLE_DEVICES=", *torchrun(nodes, "--no-python")]
        launcher += ["sh", "-c", 'exec "$@" --checkpoints "$0/node-$RANK"', "{dir}"]
    assert drilled("accuracy", *COUNTS, "mnist.py", *options, launcher=launcher, drill=drill) >= 96


def resizing():
    """Three interruptions take the run through 4, 3, 2 and 1 ranks."""
    return dict(
        launcher=["env", "CUDA_VISIBLE_DEVICES=", *torchrun(1, "--no-python")], drill=["--resize"]
    )


@pytest.mark.parametrize("dtype", ["fp32", pytest.param("fp16", marks=long_form)])
def test_mnist_ends_on_the_same_bits_while_the_number_of_ranks_changes(mnist, dtype):
    options = mnist, "--epochs", 1, "--batch", 120, "--micro-batch", 24, "--dtype", dtype
    assert drilled("accuracy", 1, 2, "mnist.py", *options, **resizing()) >= 90


@long_form
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_the_language_model_ends_on_the_same_bits_while_the_number_of_ranks_changes(text, dtype):
    options = text, "--steps", 40, "--micro-batch", 3, "--dtype", dtype
    assert drilled("loss", 1, 2, "language_model.py", *options, **resizing()) < 4.5


def on_s3(request, ranks):
    launcher = (
        ["env", "CUDA_VISIBLE_DEVICES=", *torchrun(ranks, "--no-python")] if ranks > 1 else []
    )
    return dict(
        launcher=launcher, drill=["--lose-disk", "--mirror", request.getfixturevalue("bucket")]
    )


@long_form
@pytest.mark.parametrize(("ranks", "parallel"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_lightning_passes_a_drill_that_loses_the_disk(request, ranks, parallel):
    options = ["--mirror", "{mirror}", "--parallel", parallel]
    assert (
        drilled("best accuracy", 1, 1, "lightning_digits.py", *options, **on_s3(request, ranks))
        > 90
    )


@long_form
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["full", "lora"])
def test_hugging_face_passes_a_drill_that_loses_the_disk(request, text, ranks, lora, tmp_path):
    import transformers

    for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        kind.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path)  # Ranks get no DNS.
    options = [text, "--mirror", "{mirror}", "--steps", 6, "--context", 16, *lora]
    options += ["--model", tmp_path]
    assert (
        drilled("validation loss", 1, 1, "hugging_face.py", *options, **on_s3(request, ranks)) < 6
    )


@long_form
def test_a_compiled_model_passes_a_drill(mnist):
    assert drilled("accuracy", *COUNTS, "mnist.py", mnist, "--compile") >= 96


@pytest.fixture
def changing_workers(tmp_path):
    """A launcher that gives each start of a script another number of workers."""
    script = 'echo >>"$0"; exec "$@" --workers $(($(wc -l <"$0") % 4))'
    return "sh", "-c", script, tmp_path / "starts"


@long_form
def test_fine_tuning_learns_under_a_drill_while_the_workers_change(tmp_path, changing_workers):
    flowers = example_data.flowers(tmp_path)
    assert drilled("accuracy", *COUNTS, "finetune.py", flowers, launcher=changing_workers) >= 50


@long_form
def test_the_language_model_learns_under_a_drill_while_the_workers_change(text, changing_workers):
    # Single letters' frequencies alone would give 3.3 or more.
    assert drilled("loss", *COUNTS, "language_model.py", text, launcher=changing_workers) < 2.8


@long_form
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_the_language_model_passes_a_drill_on_two_ranks(text, parallel):
    options = [text, "--steps", 300, "--parallel", parallel]
    launcher = "env", "CUDA_VISIBLE_DEVICES=", *torchrun(2, "--no-python")
    assert drilled("loss", 5, 5, "language_model.py", *options, launcher=launcher) < 3.3


def test_the_language_model_learns_from_a_mixture_on_s3_when_the_disk_is_lost(
    request, text, bucket
):
    content = text.read_bytes()
    for name, part in [("a.txt", content[:100_000]), ("b.txt", content[100_000:])]:
        s3.put(f"{bucket}-data/{name}", part)
    options = [f"{bucket}-data/a.txt", f"{bucket}-data/b.txt", "--weights", 1, 2]
    options += ["--checkpoints", "{dir}/run", "--cache", "{dir}/cache", "--mirror", "{mirror}"]
    options += ["--steps", 2000 if FULL_DRILL else 150]
    assert drilled("loss", *COUNTS, "language_model.py", *options, **on_s3(request, 1)) < 3.3


def run_language_model(text, run, parallel, notice_at):
    """Returns the running loss at each step."""
    sys.argv[1:] = [str(text), "--checkpoints", str(run)]
    sys.argv += ["--steps", "6", "--workers", "0", "--parallel", parallel]
    warnings.filterwarnings("ignore", "(?s).*different set-up")
    step, losses = dlrt.CheckpointManager.step, []

    def watched_step(checkpoints):
        losses.append(sys._getframe(1).f_globals["recent_loss"].item())
        if checkpoints.current_step + 1 == notice_at:
            signal.raise_signal(signal.SIGUSR1)
        step(checkpoints)
        if checkpoints.done:
            checkpoints.wait()
            raise SystemExit  # Spares it the sample of text.

    dlrt.CheckpointManager.step = watched_step
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "examples" / "language_model.py"))
    return losses


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_the_language_model_goes_on_from_two_ranks_on_one_and_on_three(tmp_path, text, parallel):
    def losses(ranks, run, notice_at=None):
        return on_ranks(ranks, run_language_model, text, run, parallel, notice_at, init=False)[0]

    straight, before = losses(2, tmp_path / "straight"), losses(2, tmp_path / "run", 3)
    assert before == straight[:3]
    for ranks in (1, 3):
        run = shutil.copytree(tmp_path / "run", tmp_path / str(ranks))
        rounding = 1e-5 if parallel == "fsdp" else 0
        assert losses(ranks, run) == pytest.approx(straight[3:], rel=rounding, abs=0)


def test_the_demo_learns_under_a_drill():
    assert drilled("accuracy", 0, 1, "digits.py") >= 96
