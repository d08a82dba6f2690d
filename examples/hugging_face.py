"""Fine-tunes distilgpt2 on a text file with Hugging Face's Trainer. Stop it, and run it again.

Under torchrun it trains on all ranks.
"""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from dlrt.transformers import SpotCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", metavar="TEXT", type=Path)
parser.add_argument("--checkpoints", default="runs/hugging_face")
parser.add_argument("--mirror", help="a directory or s3://bucket/prefix")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--lora", action="store_true", help="train only an adapter")
parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp", help="for several GPUs")
args = parser.parse_args()

transformers.enable_full_determinism(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)  # type: ignore[attr-defined]
model = transformers.AutoModelForCausalLM.from_pretrained(args.model)  # type: ignore[attr-defined]
if args.lora:
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))

tokens = torch.tensor(tokenizer(args.text.read_text(), verbose=False).input_ids)
rows = [dict(input_ids=row, labels=row) for row in tokens.unfold(0, args.context, args.context)]

sharding: dict[str, Any] = dict(fsdp=True, fsdp_config=dict(version=2))
arguments = transformers.TrainingArguments(
    args.checkpoints,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-3 if args.lora else 5e-5,
    eval_strategy="steps",
    eval_steps=0.5,
    save_strategy="no",  # dlrt's checkpoints are enough, and training does not wait for them.
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
    **(sharding if args.parallel == "fsdp" else {}),
)
trainer = transformers.Trainer(
    model,
    arguments,
    transformers.default_data_collator,
    train_dataset=rows[8:],
    eval_dataset=rows[:8],
    processing_class=tokenizer,
    callbacks=[SpotCallback(mirror=args.mirror)],
)
trainer.train()
loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"validation loss {loss:.4f}")
