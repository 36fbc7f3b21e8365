"""Reentrant checkpointing hides parameters from DDP's search for unused ones, so every rank marks them ready twice."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.vision = nn.Embedding(20, 8), nn.Linear(8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3))
        self.head = nn.Linear(8, 20)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=True)  # CAUSE
        return self.head(x)


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(Captioner(), find_unused_parameters=True)  # CAUSE
opt = torch.optim.AdamW(model.parameters())
for step in range(4):
    tokens = torch.randint(20, (12,))
    loss = nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:])
    loss.backward()
    opt.step()
    opt.zero_grad()
    if rank == 0:  # DECOY
        print(step, loss.item())
dist.destroy_process_group()
