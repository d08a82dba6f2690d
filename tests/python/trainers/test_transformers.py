import multiprocessing
import os
import signal

import pytest
import torch

import dlrt
from helpers import assert_same, eventually
from loading import shared_data

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def trainer_for(run, model, samples, happenings, callback=(), **options):
    """Its `taken` lists the steps that it takes."""
    import transformers

    from dlrt.transformers import SpotCallback

    spot, taken = SpotCallback(**dict(callback)), []

    class Script(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            taken.append(state.global_step + 1)
            happenings.get(taken[-1], lambda _: None)(spot._watcher)

    arguments = transformers.TrainingArguments(
        run,
        per_device_train_batch_size=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        learning_rate=1e-3,
        **options,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=samples, callbacks=[spot, Script()]
    )
    trainer.taken = taken
    return trainer


def stopped(trainer):
    with pytest.raises(dlrt.Preempted):
        trainer.train()
    return trainer.taken


def test_lora_on_distilgpt2_survives_a_notice_and_a_sigterm_and_ends_on_the_same_bits(
    tmp_path, server
):
    import peft
    import transformers

    text = shared_data("tinyshakespeare/input.txt").read_text()[:3000]
    name = "distilbert/distilgpt2"
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    samples = [dict(input_ids=row, labels=row) for row in tokens[:128].view(8, 16)]

    def make(run, happenings, **callback):
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(name)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=4))
        return trainer_for(
            tmp_path / run,
            model,
            samples,
            happenings,
            callback,
            max_steps=7,
            dataloader_num_workers=1,
        )

    def interrupt(watcher):
        server.interrupt()
        eventually(lambda: watcher.notice)

    def sigterm_to_all(watcher):
        for pid in [os.getpid(), *(each.pid for each in multiprocessing.active_children())]:
            os.kill(pid, signal.SIGTERM)
        eventually(lambda: watcher.notice)

    assert stopped(make("run", {2: interrupt}, endpoint=server.endpoint, interval=0.01)) == [1, 2]
    assert stopped(make("run", {5: sigterm_to_all})) == [3, 4, 5]
    resumed = make("run", {})
    assert resumed.train().global_step == 7
    (straight := make("straight", {})).train()
    assert resumed.taken == [6, 7]
    adapters = [peft.get_peft_model_state_dict(each.model) for each in (resumed, straight)]
    assert all(weight.any() for weight in adapters[0].values())
    assert_same(*adapters)


class Tiny(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def tiny(run, happenings=(), **options):
    samples = [dict(x=torch.ones(2))] * 8
    return trainer_for(run, Tiny(), samples, dict(happenings), **dict(max_steps=6) | options)


def test_a_save_that_was_cut_short_is_passed_over(run):
    stopped(tiny(run, {5: dlrt.SpotWatcher.trigger}, save_steps=2))
    (run / "checkpoint-5" / "trainer_state.json").write_text('{"global')
    (run / "checkpoint-6").mkdir()
    trainer = tiny(run)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.taken == [5, 6]


def test_a_notice_at_the_last_step_lets_the_run_finish_and_a_rerun_takes_no_step(run):
    assert tiny(run, {6: dlrt.SpotWatcher.trigger}, save_strategy="no").train().global_step == 6
    again = tiny(run)
    assert (again.train().global_step, again.taken) == (6, [])


def test_a_rebalance_warning_saves_and_goes_on(run, server):
    def rebalance(watcher):
        server.rebalance()
        eventually(lambda: watcher.notice)

    callback = dict(endpoint=server.endpoint, interval=0.01)
    assert tiny(run, {3: rebalance}, callback=callback).train().global_step == 6
    assert sorted(path.name for path in run.glob("checkpoint-*")) == [
        "checkpoint-3",
        "checkpoint-6",
    ]


def test_a_trainer_that_could_not_resume_is_refused(run):
    with pytest.raises(ValueError, match="save_only_model"):
        tiny(run, save_only_model=True).train()
    stopped(trainer := tiny(run, {1: dlrt.SpotWatcher.trigger}))
    with pytest.raises(RuntimeError, match="would restart from step 0"):
        type(trainer).train(tiny(run))
