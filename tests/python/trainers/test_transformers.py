import json
import multiprocessing
import os
import random
import shutil
import signal
import warnings

import pytest
import torch

import dlrt
from helpers import assert_same, command, eventually
from launching import on_ranks
from loading import shared_data

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )

    def forward(self, x, labels):
        return {"loss": (self.net(x).squeeze(1) - labels).square().mean()}


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return dict(x=torch.randn(2) + random.random(), labels=float(index % 3))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(10))


def trainer_for(run, happenings=(), spot=(), model=None, data=None, callbacks=(), **options):
    """Its `taken` lists the steps that it takes. Each happening comes once."""
    import transformers

    from dlrt.transformers import SpotCallback

    transformers.set_seed(0)
    happenings = happenings or {}

    def happen(when):
        happenings.pop(when, lambda _: None)(trainer)

    class Script(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            trainer.taken.append(state.global_step + 1)
            happen(trainer.taken[-1])

        def on_prediction_step(self, args, state, control, **_):
            trainer.predicted += 1
            happen(f"evaluating {state.global_step}")

    options = dict(max_steps=6, learning_rate=0.05, report_to=[], logging_steps=2) | options
    arguments = transformers.TrainingArguments(
        run,
        per_device_train_batch_size=options.pop("batch_size", 2),
        per_device_eval_batch_size=1,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    trainer = transformers.Trainer(
        model or Tiny(),
        arguments,
        train_dataset=data or Noisy(),
        eval_dataset=[Noisy()[index] for index in range(4)],
        callbacks=[Script(), *([] if spot is None else [SpotCallback(**dict(spot))]), *callbacks],
    )
    trainer.taken, trainer.predicted = [], 0
    return trainer


def notice(trainer):
    os.kill(os.getpid(), signal.SIGTERM)
    watcher = getattr(trainer, "dlrt_watcher", None) or trainer.dlrt_job.watcher
    eventually(lambda: watcher.notice)


def crash(_):
    raise InterruptedError


def stopped(trainer, **options):
    with pytest.raises(dlrt.Preempted):
        trainer.train(**options)
    return trainer


def until_finished(make):
    """The last trainer, with the steps of all."""
    taken = []
    while True:
        trainer = make()
        try:
            trainer.result = trainer.train()
        except (dlrt.Preempted, InterruptedError):
            taken += trainer.taken
        else:
            trainer.taken = taken + trainer.taken
            return trainer


def outcome(trainer):
    kept = ("step", "epoch", "loss", "eval_loss", "learning_rate", "grad_norm", "train_loss")
    history = [{k: logs[k] for k in kept if k in logs} for logs in trainer.state.log_history]
    return trainer.model.state_dict(), history, trainer.state.best_global_step


BEST = dict(load_best_model_at_end=True, save_total_limit=1)
SETTINGS = {
    "accumulation": dict(gradient_accumulation_steps=2, max_steps=-1, num_train_epochs=2),
    "workers": dict(dataloader_num_workers=1, dataloader_persistent_workers=True, max_steps=7),
    "stream": dict(data=Stream(), max_steps=7, eval_strategy="epoch"),
    "by epoch": dict(eval_strategy="epoch", save_strategy="epoch", max_steps=12, **BEST),
    "plateau": dict(
        eval_strategy="steps",
        eval_steps=1,
        save_steps=1,
        eval_on_start=True,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs=dict(patience=0),
        **BEST,
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_stop_at_every_step_and_evaluation_on_a_new_disk_changes_nothing(name, tmp_path):
    straight = until_finished(lambda: trainer_for(tmp_path / "straight", **SETTINGS[name]))
    happenings = dict.fromkeys(straight.taken, notice)
    happenings |= {f"evaluating {step}": (notice, crash)[step % 2] for step in straight.taken}
    disks = (tmp_path / f"disk-{number}" for number in range(99))
    spot = dict(mirror=tmp_path / "mirror")
    resumed = until_finished(lambda: trainer_for(next(disks), happenings, spot, **SETTINGS[name]))
    assert resumed.taken == straight.taken
    assert_same(outcome(resumed), outcome(straight))
    if straight.args.load_best_model_at_end:
        folders = [path.name for path in (tmp_path / "mirror/dlrt-files").glob("*/model.*")]
        assert folders == ["model.safetensors"]


def test_early_stopping_keeps_its_patience_and_a_finished_run_takes_no_step(tmp_path):
    import transformers

    def make(run, happenings=()):
        stopping = [transformers.EarlyStoppingCallback(3)]
        options = dict(eval_strategy="steps", eval_steps=1, save_steps=1, max_steps=99, **BEST)
        return trainer_for(tmp_path / run, happenings, callbacks=stopping, **options)

    straight = until_finished(lambda: make("a"))
    happenings = {straight.taken[-2]: notice}
    resumed = until_finished(lambda: make("b", happenings))
    assert resumed.taken == straight.taken and len(straight.taken) < 99
    again = until_finished(lambda: make("b"))
    assert (again.taken, again.predicted) == ([], 0)
    assert_same(again.model.state_dict(), straight.model.state_dict())


@pytest.mark.parametrize("first", [3, 5])
def test_a_finished_run_goes_on_when_it_is_given_more_steps(first, tmp_path):
    def train(run, steps):
        options = dict(max_steps=steps, lr_scheduler_type="constant")
        return until_finished(lambda: trainer_for(tmp_path / run, **options))

    train("a", first)
    longer = train("a", 8)
    assert longer.taken == [*range(first + 1, 9)]
    assert_same(longer.model.state_dict(), train("b", 8).model.state_dict())


def test_a_second_call_is_a_stage_of_its_own_and_another_trainer_is_warned(tmp_path):
    def both(run, happenings):
        trainer = trainer_for(tmp_path / run, happenings, max_steps=3)
        trainer.train()
        trainer.model.net[0].bias.data.zero_()
        happenings |= happenings.pop("then", {})
        trainer.train()
        return trainer

    with pytest.raises(dlrt.Preempted):
        both("a", {"then": {2: notice}})
    with pytest.warns(UserWarning, match="has already finished the run"):
        resumed = both("a", {})
    straight = both("b", {})
    assert (resumed.taken, straight.taken) == ([3], [1, 2, 3, 1, 2, 3])
    assert_same(resumed.model.state_dict(), straight.model.state_dict())


def test_more_state_and_the_last_metrics_outlast_a_rerun(run):
    for extra in (torch.ones(2), restored := torch.zeros(2)):
        spot = dict(state=dict(extra=extra))
        trainer_for(run, spot=spot, eval_strategy="steps", eval_steps=6).train()
    trainer_for(run, spot=spot).train()
    assert restored.all() and dlrt.load(run, dlrt.Best("eval_loss"), only="extra")


def test_a_notice_ends_a_long_evaluation(run):
    trainer = trainer_for(run, {"evaluating 2": notice}, eval_strategy="steps", eval_steps=2)
    assert stopped(trainer).predicted == 1
    assert "eval_loss" not in command("ls", run)[1]
    trainer_for(run, eval_strategy="steps", eval_steps=2).train()
    assert "eval_loss" in command("ls", run)[1]


def test_a_crash_goes_back_to_dlrts_checkpoint_and_not_to_the_trainers(tmp_path):
    happenings = {2: crash, 6: crash}
    options = dict(save_steps=2)
    resumed = until_finished(lambda: trainer_for(tmp_path / "a", happenings, **options))
    assert resumed.taken == [1, 2, 1, 2, 3, 4, 5, 6, 5, 6]
    assert_same(outcome(resumed), outcome(until_finished(lambda: trainer_for(tmp_path / "b"))))


def test_a_best_model_that_has_been_lost_is_reported_and_replaced(run):
    options = dict(eval_strategy="steps", eval_steps=2, save_steps=2, **BEST)
    stopped(trainer_for(run, {3: notice}, **options))
    shutil.rmtree(run / "checkpoint-2")
    with pytest.warns(UserWarning, match="checkpoint-2, has been lost"):
        assert until_finished(lambda: trainer_for(run, **options)).state.best_global_step > 2


def test_only_the_trainers_folders_are_mirrored_from_the_working_directory(run, monkeypatch):
    run.mkdir()
    monkeypatch.chdir(run)
    (run / "credentials.json").touch()
    trainer_for(".", spot=dict(mirror=run.parent / "mirror")).train()
    assert [path.name for path in run.parent.glob("mirror/dlrt-files/*")] == ["checkpoint-6"]


def seeing(seen):
    class Seen(Noisy):
        def __getitem__(self, index):
            return dict(x=torch.ones(2), labels=float(index))

    class Model(Tiny):
        def forward(self, x, labels):
            seen.extend(labels.int().tolist())
            return super().forward(x, labels)

    return dict(model=Model(), data=Seen())


@pytest.mark.parametrize("is_named", [False, True])
def test_a_run_goes_on_from_a_folder_of_the_trainers(is_named, tmp_path):
    seen, run = [], tmp_path / ("new" if is_named else "old")
    with pytest.raises(InterruptedError):
        trainer_for(
            tmp_path / "old", {8: crash}, None, save_steps=7, max_steps=10, **seeing(seen)
        ).train()
    (tmp_path / "old/checkpoint-8").mkdir()  # A save that was cut short.
    source = dict(resume_from_checkpoint=str(tmp_path / "old/checkpoint-7") if is_named else True)
    assert stopped(trainer_for(run, {8: notice}, max_steps=10, **seeing(seen)), **source).taken == [
        8
    ]
    shutil.rmtree(tmp_path / "old/checkpoint-7")
    assert trainer_for(run, max_steps=10, **seeing(seen)).train(**source).global_step == 10
    assert sorted(seen[10:]) == [*range(10)]


def test_the_batch_size_may_change_in_the_middle_of_an_epoch(run):
    stopped(trainer_for(run, {2: notice}))
    assert until_finished(lambda: trainer_for(run, batch_size=3)).taken == [3, 4, 5, 6]


def test_tensorboard_gets_one_curve_with_no_step_twice(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    happenings = {2: notice, 6: crash}
    options = dict(report_to=["tensorboard"], logging_steps=1)
    trainer = until_finished(lambda: trainer_for(run, happenings, **options))
    (folder,) = (run / "runs").iterdir()
    curve = [
        (each.step, each.value)
        for each in EventAccumulator(str(folder)).Reload().Scalars("train/loss")
    ]
    logged = [(logs["step"], logs["loss"]) for logs in trainer.state.log_history[:-1]]
    assert curve == [(step, pytest.approx(loss)) for step, loss in logged] and len(curve) == 6
    assert json.loads(command("report", run, "--json", "--out", run / "report.html")[1])["runs"][0][
        "recorded"
    ]["loss"]


def test_what_could_not_resume_is_refused(run, tmp_path, monkeypatch):
    from dlrt.transformers import SpotCallback

    monkeypatch.chdir(tmp_path)  # The Trainer takes a URL for a relative path, and creates it.
    with pytest.raises(TypeError, match=r"no option miror\. Did you mean mirror"):
        SpotCallback(miror="s3://a/b")
    with pytest.raises(ValueError, match=r"output_dir is a URL.*mirror="):
        trainer_for("s3://bucket/run")
    trainer_for(run).train()
    with pytest.raises(ValueError, match="already holds a run"):
        trainer_for(run).train(resume_from_checkpoint=False)


def test_a_strategy_that_dlrt_cannot_save_resumes_from_the_trainers_folders(run, monkeypatch):
    monkeypatch.setattr("dlrt.transformers.unsupported_strategy", lambda _: "DeepSpeed")
    with pytest.raises(ValueError, match="cannot save the state of DeepSpeed"):
        trainer_for(run, spot=dict(mirror=run.parent / "mirror")).train()
    happenings = {2: notice, 6: notice}
    assert until_finished(lambda: trainer_for(run, happenings)).taken == [1, 2, 3, 4, 5, 6]
    assert until_finished(lambda: trainer_for(run)).taken == []
    assert not list(run.glob("step-*"))


def gpt2(lora):
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = dict(vocab_size=50, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    rows = [dict(input_ids=row, labels=row) for row in torch.randint(50, (12, 8))]
    return dict(
        model=peft.get_peft_model(model, peft.LoraConfig(r=2)) if lora else model, data=rows
    )


@pytest.mark.parametrize("lora", [False, True])
def test_an_export_loads_with_from_pretrained(lora, run, tmp_path, monkeypatch):
    import peft
    import transformers

    monkeypatch.setattr("dlrt._storage.huggingface.SHARD_BYTES", 2000)
    (trainer := trainer_for(run, **gpt2(lora))).train()
    out = tmp_path / "out"
    assert command("export", run, out, "--format", "huggingface")[0] == 0
    if lora:
        loaded = peft.PeftModel.from_pretrained(gpt2(False)["model"], out)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
        assert len(list(out.glob("model-*"))) > 2
    assert_same(dict(loaded.state_dict()), dict(trainer.model.state_dict()))
    assert "--force" in command("export", run, out, "--format", "huggingface")[2]
    monkeypatch.undo()
    assert command("export", run, out, "--format", "huggingface", "--force")[0] == 0
    assert len(list(out.glob("*.safetensors*"))) == 1


WORDS = ["<end>", *"abcdefghijklmno"]


def language_model():
    """A random one with dropout and tied embeddings, and a tokenizer that needs no download."""
    import tokenizers
    import transformers

    transformers.set_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    sizes = dict(vocab_size=len(WORDS), n_embd=8, n_layer=1, n_head=1, n_positions=16)
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config), tokenizer


def test_trls_sft_trainer_resumes_to_the_same_bits_after_a_notice(tmp_path):
    import datasets
    import transformers
    import trl

    from dlrt.transformers import SpotCallback

    texts = [" ".join(random.choices(WORDS[1:], k=length)) for length in range(3, 13)]

    def make(run, notices):
        class Script(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                trainer.taken.append(state.global_step + 1)
                if trainer.taken[-1] in notices:
                    notice(trainer)

        model, tokenizer = language_model()
        arguments = trl.SFTConfig(
            tmp_path / run,
            max_steps=7,
            per_device_train_batch_size=2,
            learning_rate=0.05,
            logging_steps=2,
            max_length=16,
            bf16=False,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = trl.SFTTrainer(
            model,
            arguments,
            train_dataset=datasets.Dataset.from_dict({"text": texts}),
            processing_class=tokenizer,
            callbacks=[Script(), SpotCallback()],
        )
        trainer.taken = []
        return trainer

    assert stopped(make("resumed", {3})).taken == [1, 2, 3]
    (resumed := make("resumed", ())).train()
    (straight := make("straight", ())).train()
    assert resumed.taken == [4, 5, 6, 7]
    assert_same(outcome(resumed), outcome(straight))


def save_under_fsdp2(run):
    """Returns the trained weights, whole."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from dlrt.transformers import ModelFiles

    model, tokenizer = language_model()
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    state = dict(model=model, optimizer=optimizer, huggingface=ModelFiles(model, tokenizer))
    with dlrt.CheckpointManager(run, state) as checkpoints:
        tokens = torch.randint(len(WORDS), (2, 2, 8))[mesh.get_rank()]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        checkpoints.save(1)
    return {name: shard.full_tensor() for name, shard in model.state_dict().items()}


def test_an_export_of_two_ranks_fsdp2_shards_loads_whole_with_its_tokenizer(run, tmp_path):
    import transformers

    trained, _ = on_ranks(2, save_under_fsdp2, run)
    out = tmp_path / "out"
    assert command("export", run, out, "--format", "huggingface")[0] == 0
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_same(dict(loaded.state_dict()), trained)
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert (tokenizer("c a b").input_ids, tokenizer.eos_token_id) == ([3, 1, 2], 0)


def test_an_export_of_another_model_says_what_is_missing(run, tmp_path):
    trainer_for(run).train()
    assert "ModelFiles" in command("export", run, tmp_path / "a", "--format", "huggingface")[2]


def train_on_a_rank(folder, kind):
    warnings.simplefilter("ignore")
    rank = os.environ["LOCAL_RANK"] = os.environ["RANK"]

    def train(run, happenings):
        def make():
            options = dict(data=Stream()) if kind == "stream" else {}
            return trainer_for(
                folder / run, happenings, eval_strategy="steps", eval_steps=4, **options
            )

        return until_finished(make)

    resumed = train("a", {2: notice, "evaluating 4": notice} if rank == "1" else {})
    straight = train("b", {})
    assert resumed.taken == straight.taken
    assert_same(outcome(resumed), outcome(straight))


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_two_ranks_stop_together_and_end_on_the_same_bits(kind, tmp_path):
    on_ranks(2, train_on_a_rank, tmp_path, kind, init=False)


def test_lora_on_distilgpt2_survives_a_notice_and_a_sigterm_to_its_workers(tmp_path, server):
    import peft
    import transformers

    text = shared_data("tinyshakespeare/input.txt").read_text()[:3000]
    name = "distilbert/distilgpt2"
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    samples = [dict(input_ids=row, labels=row) for row in tokens[:128].view(8, 16)]

    def make(run, happenings):
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(name)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=4))
        spot = dict(endpoint=server.endpoint, interval=0.01)
        options = dict(max_steps=7, dataloader_num_workers=1, learning_rate=1e-3)
        return trainer_for(tmp_path / run, happenings, spot, model, samples, **options)

    def interrupt(trainer):
        server.interrupt()
        eventually(lambda: trainer.dlrt_job.watcher.notice)
        server.clear()

    def sigterm_to_all(trainer):
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGTERM)
        notice(trainer)

    happenings = {2: interrupt, 5: sigterm_to_all}
    resumed = until_finished(lambda: make("run", happenings))
    straight = until_finished(lambda: make("straight", {}))
    assert not happenings and resumed.taken == straight.taken
    adapters = [peft.get_peft_model_state_dict(each.model) for each in (resumed, straight)]
    assert all(weight.any() for weight in adapters[0].values())
    assert_same(*adapters)
