"""The number of forecast steps comes from a generator seeded by rank, so the ranks call a sharded block
unequally often."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.advance, self.decode = nn.Linear(6, 12), nn.Linear(12, 12), nn.Linear(12, 6)

    def forward(self, state, horizon):
        latent = self.encode(state)
        for _ in range(horizon):  # CAUSE
            latent = latent + self.advance(latent).tanh()
        return self.decode(latent)


class Windows:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def draw(self, policy):
        state = torch.from_numpy(self.rng.normal(size=(4, 6))).float()
        horizon = 2 if policy == "fixed" else int(self.rng.integers(2, 5))  # CAUSE origin
        return state, horizon


dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = Forecaster()
fully_shard(model.advance, mesh=mesh)
fully_shard(model, mesh=mesh)
opt = torch.optim.AdamW(model.parameters())
windows = Windows(seed=100 + rank)
for step in range(8):
    state, horizon = windows.draw("fixed" if step < 3 else "random")
    loss = nn.functional.mse_loss(model(state, horizon), state.roll(horizon, 1))
    loss.backward()
    opt.step()
    opt.zero_grad()
    if rank == 0:  # DECOY
        print(step, loss.item(), flush=True)
dist.destroy_process_group()
