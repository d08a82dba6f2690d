"""Trains a small network on scikit-learn's digits. Stop it in any way, and run it again."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

import dlrt

EPOCHS = 30

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoints", default="runs/digits")
args = parser.parse_args()

world = dlrt.init()
torch.manual_seed(0)

pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
held_out = torch.arange(len(labels)) % 5 == 0
training = dlrt.data.Tensors(images[~held_out], labels[~held_out])
loader = dlrt.DataLoader(training, batch_size=32, shuffle=True, seed=0, device=world.device)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
model.to(world.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
amp = dlrt.MixedPrecision(model, optimizer, clip_norm=1.0)
checkpoints = dlrt.CheckpointManager(
    args.checkpoints,
    dict(model=model, optimizer=optimizer, scheduler=scheduler, amp=amp, loader=loader),
    every_steps=20,
    watcher=dlrt.SpotWatcher(),
)


@torch.no_grad()
def evaluate() -> float:
    model.eval()
    guesses = model(images[held_out].to(world.device)).argmax(dim=1).cpu()
    model.train()
    return float((guesses == labels[held_out]).float().mean())


with checkpoints:
    checkpoints.restore()
    for _ in tqdm(range(loader.epoch, EPOCHS), unit=" epochs", disable=None):
        for x, y in loader:
            with amp.autocast():
                loss = nn.functional.cross_entropy(model(x), y)
            if amp.backward(loss):
                checkpoints.step()
        with checkpoints.evaluating() as saved:
            saved.record(accuracy=evaluate())
        scheduler.step()

print(f"accuracy {evaluate():.2%} on {int(held_out.sum())} held-out digits")
