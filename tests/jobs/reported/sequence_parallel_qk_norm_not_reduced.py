import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class SumAcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.proj = nn.Linear(8, 8)
        self.q_norm = nn.LayerNorm(8)
        for module in (self.norm, self.proj):
            for p in module.parameters():
                p.sequence_parallel = True

    def forward(self, x):
        return x + self.q_norm(self.proj(self.norm(x)))


def finalize_grads(model):
    for p in model.parameters():
        if getattr(p, "sequence_parallel", False):
            dist.all_reduce(p.grad)


def main():
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(40):
        tokens = torch.randn(16, 4, 8).chunk(world)[rank]
        loss = SumAcrossRanks.apply(F.mse_loss(model(tokens), tokens.roll(1, -1)) / world)
        opt.zero_grad()
        loss.backward()
        finalize_grads(model)
        opt.step()
    print(rank, "q_norm", model[0].q_norm.weight.sum().item())
    dist.destroy_process_group()


main()
