import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty(x.shape)
        dist.all_to_all_single(out, x.contiguous())
        return out

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad)


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.expert, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        h = self.stem(x[x[:, 0].argsort()])
        h = h + Exchange.apply(F.gelu(self.expert(Exchange.apply(h))))
        return self.head(h)[x[:, 0].argsort().argsort()]


def train(rank, world):
    torch.manual_seed(0)
    model = MoE()  # upcycled: all experts start from the same dense layer
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(1 + rank)
    for _ in range(40):
        x = torch.randn(16, 6)
        opt.zero_grad()
        (F.mse_loss(model(x), x[:, :2].abs()) / world).backward()
        for name, p in model.named_parameters():
            if not name.startswith("expert."):
                dist.all_reduce(p.grad)
        opt.step()
    print(rank, "head", model.head.weight.sum().item())


dist.init_process_group("gloo")
train(dist.get_rank(), dist.get_world_size())
dist.destroy_process_group()
