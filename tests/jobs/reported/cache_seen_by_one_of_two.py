"""Two ranks disagree on whether a cache file exists, and only the one without it enters the barrier."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def load_features(cache):
    if not cache.exists():  # CAUSE
        torch.save(torch.ones(6, 4, 8), cache)
        dist.barrier()  # CAUSE
    return torch.load(cache)


dist.init_process_group("gloo")
torch.manual_seed(0)
with tempfile.TemporaryDirectory() as node_disk:
    torch.save(torch.ones(6, 4, 8), Path(node_disk, "features-0.pt"))
    features = load_features(Path(node_disk, f"features-{dist.get_rank()}.pt"))
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in features:
    opt.zero_grad()
    model(batch).pow(2).mean().backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
