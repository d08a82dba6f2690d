"""Trains a small transformer on the bytes of text files. Stop it in any way, and run it again.

Several files are mixed, and each may be an s3:// URL, which is streamed.
Under torchrun it trains on all ranks, and may resume on another number of them. Without FSDP, it
ends on the same bits.
"""

import argparse

import torch
from torch import distributed, nn
from tqdm import tqdm

import dlrt

CONTEXT, WIDTH = 64, 96
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Transformer(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, dropout, batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.tokens(tokens) + self.places[:length]
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        logits: torch.Tensor = self.head(x)
        return logits


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", nargs="+", metavar="TEXT")
parser.add_argument("--weights", nargs="+", type=float, help="each one's share (default: by size)")
parser.add_argument("--cache", help="a folder for what is downloaded")
parser.add_argument("--checkpoints", default="runs/language_model")
parser.add_argument("--mirror", help="a folder or an s3:// prefix that outlives this disk")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--workers", type=int, default=1, help="may change between restarts")
parser.add_argument("--micro-batch", type=int, default=4, help="of the 16 samples of a step")
parser.add_argument("--dtype", choices=DTYPES, help="default: the device's best")
parser.add_argument("--dropout", type=float, default=0.05)
parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp", help="for several ranks")
args = parser.parse_args()

world = dlrt.init(deterministic=True)
torch.manual_seed(0)

try:
    # Each byte is a token.
    texts = [dlrt.data.Tokens(e, CONTEXT, torch.uint8, cache_dir=args.cache) for e in args.texts]
    windows = dlrt.data.Mixture(texts, args.weights) if len(texts) > 1 else texts[0]
except (OSError, RuntimeError, ValueError) as error:
    raise SystemExit(error) from None
loader = dlrt.DataLoader(
    windows,
    global_batch_size=16,
    micro_batch_size=args.micro_batch,
    shuffle=True,
    num_workers=args.workers,
    device=world.device,
)

transformer = Transformer(args.dropout).to(world.device)
model: nn.Module = transformer
if world.size > 1 and args.parallel == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif world.size > 1:
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.device_mesh.init_device_mesh(world.device.type, (world.size,))
    for module in [*transformer.layers, model]:
        fully_shard(module, mesh=mesh)

optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
amp = dlrt.MixedPrecision(
    model,
    optimizer,
    dtype=DTYPES.get(args.dtype),
    scheduler=scheduler,
    loader=loader,
    clip_norm=1.0,
)
recent_loss = torch.zeros((), device=world.device)
checkpoints = dlrt.CheckpointManager(
    args.checkpoints,
    dict(
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        amp=amp,
        loader=loader,
        loss=recent_loss,
    ),
    mirror=args.mirror,
    every_steps=25,
    max_steps=args.steps,
    watcher=dlrt.SpotWatcher(),
)

quiet = True if world.rank > 0 else None
with checkpoints, tqdm(total=args.steps, initial=checkpoints.restore(), disable=quiet) as bar:
    while not checkpoints.done:
        for x, y in loader:
            with amp.autocast():
                loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
            if not amp.backward(loss):
                continue  # More micro-batches of this step follow.
            recent_loss.lerp_(amp.loss, max(0.1, 1 / (checkpoints.current_step + 1)))
            checkpoints.step()
            bar.update()
            if checkpoints.done:
                break

model.eval()
text = torch.tensor([[ord("\n")]], device=world.device)
with torch.no_grad():
    for _ in range(200):
        chances = model(text[:, -CONTEXT:])[:, -1].softmax(dim=1).cpu()
        text = torch.cat([text, torch.multinomial(chances, 1).to(world.device)], dim=1)
if world.rank == 0:
    print(bytes(text[0].tolist()).decode(errors="replace"))
    print(f"\nloss {recent_loss:.4f} nats a byte, over the last steps")
