"""Fine-tunes a pretrained ResNet-18 on a folder of classes. Stop it in any way, and run it again.

Needs timm, which downloads the weights from Hugging Face. Every fifth image is held out.
"""

import argparse
from typing import Any

import timm
import torch
from torch import nn
from torch.utils.data import Subset
from torchvision.transforms import v2
from tqdm import tqdm

import dlrt
from dlrt.data import ImageFolder, Recipe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", metavar="FOLDER", help="with one folder of images for each class")
parser.add_argument("--checkpoints", default="runs/finetune")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--size", type=int, default=224, help="of an image, in pixels")
parser.add_argument("--workers", type=int, default=2, help="may change between restarts")
args = parser.parse_args()

world = dlrt.init()
torch.manual_seed(0)
torch.backends.cudnn.deterministic = True

to_floats = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
]
augment = [
    v2.RandomResizedCrop(args.size, scale=(0.5, 1)),
    v2.RandomHorizontalFlip(),
    v2.TrivialAugmentWide(),
]
centre = [v2.Resize(round(args.size / 0.875)), v2.CenterCrop(args.size)]
crops = Recipe(v2.Compose([*augment, *to_floats, v2.RandomErasing(0.1)]), channels_last=True)
centres = Recipe(v2.Compose([*centre, *to_floats]), channels_last=True)
try:
    images = ImageFolder(args.folder, crops)
except RuntimeError as error:
    raise SystemExit(error) from None
training = Subset(images, [i for i in range(len(images)) if i % 5])
held_out = Subset(ImageFolder(args.folder, centres), range(0, len(images), 5))
loader = dlrt.DataLoader(
    training, 16, shuffle=True, drop_last=True, num_workers=args.workers, device=world.device
)
test_loader = dlrt.DataLoader(held_out, 32, num_workers=args.workers, device=world.device)
if len(loader) == 0:
    raise SystemExit(f"{args.folder} has only {len(images)} images. It needs at least 20.")

model: Any = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(images.classes))
model.to(world.device, memory_format=torch.channels_last)
head = list(model.fc.parameters())
body = [parameter for name, parameter in model.named_parameters() if not name.startswith("fc.")]
optimizer = torch.optim.AdamW([dict(params=body, lr=3e-4), dict(params=head, lr=1e-2)], fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
amp = dlrt.MixedPrecision(model, optimizer, scheduler=scheduler)
checkpoints = dlrt.CheckpointManager(
    args.checkpoints,
    dict(model=model, optimizer=optimizer, scheduler=scheduler, amp=amp, loader=loader),
    every_steps=10,
    keep_best=dlrt.Best("accuracy", mode="max"),
    watcher=dlrt.SpotWatcher(),
)


@torch.no_grad()
def evaluate() -> float:
    model.eval()
    right = sum(int((model(x).argmax(dim=1) == y).sum()) for x, y in test_loader)
    model.train()
    return right / len(held_out)


with checkpoints:
    checkpoints.restore()
    for epoch in range(loader.epoch, args.epochs):
        seen = loader.position // loader.batch_size
        for x, y in tqdm(loader, f"epoch {epoch + 1}", initial=seen, disable=None):
            with amp.autocast():
                loss = nn.functional.cross_entropy(model(x), y)
            if amp.backward(loss):
                checkpoints.step()
        with checkpoints.evaluating() as saved:
            saved.record(accuracy=evaluate())

print(f"the loop waited for data {loader.stats().wait_share:.1%} of the time")
print(f"accuracy {evaluate():.2%} on {len(held_out)} held-out images")
