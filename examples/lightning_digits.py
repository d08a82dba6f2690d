"""Trains a digit classifier with Lightning. Stop it in any way, and run it again.

Under torchrun it trains on all ranks.
"""

import argparse
import os
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from dlrt.lightning import SpotCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        correct = self.net(batch[0]).argmax(1) == batch[1]
        self.log("accuracy", 100 * correct.float().mean(), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoints", default="runs/lightning_digits")
parser.add_argument("--mirror", help="a directory or s3://bucket/prefix")
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp", help="for several ranks")
args = parser.parse_args()

lightning.seed_everything(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
training = DataLoader(TensorDataset(images[300:], labels[300:]), 16, shuffle=True)
validation = DataLoader(TensorDataset(images[:300], labels[:300]), 50)

ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
sharded = ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
best = ModelCheckpoint(monitor="accuracy", mode="max")
trainer = lightning.Trainer(
    default_root_dir=args.checkpoints,
    max_epochs=args.epochs,
    accumulate_grad_batches=2,
    devices=ranks,
    strategy="auto" if ranks == 1 else sharded if args.parallel == "fsdp" else "ddp",
    deterministic=True,
    enable_progress_bar=False,
    callbacks=[best, SpotCallback(mirror=args.mirror)],
)
trainer.fit(Classifier(), training, validation)
if trainer.is_global_zero:
    print(f"best accuracy {best.best_model_score:.2f}")
