"""Takes two more steps of a compiled model, and prints what had to be compiled for them."""

import json
import sys

import torch
from torch._dynamo.utils import counters

import dlrt

built = []
sys.addaudithook(
    lambda event, args: (
        event == "subprocess.Popen" and "-o" in args[1] and "-E" not in args[1] and built.append(1)
    )
)
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loss_of = torch.compile(lambda x: model(x).square().mean())
state = dict(model=model, optimizer=optimizer)
with dlrt.CheckpointManager(sys.argv[1], state, mirror=sys.argv[2]) as checkpoints:
    checkpoints.restore()
    for _ in range(2):
        loss_of(torch.randn(4, 8)).backward()
        optimizer.step()
        checkpoints.step()
print(json.dumps(dict(graphs=counters["inductor"]["fxgraph_cache_miss"], kernels=len(built))))
