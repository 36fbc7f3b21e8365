import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class ShardedAdam:
    def __init__(self, params):
        self.params = list(params)
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        flat = nn.utils.parameters_to_vector(self.params).detach()
        self.size = -(-len(flat) // self.world)
        self.span = slice(self.rank * self.size, (self.rank + 1) * self.size)
        self.master = self.flatten(self.params)[self.span].clone().requires_grad_()
        self.inner = torch.optim.Adam([self.master], lr=1e-2)

    def flatten(self, tensors):
        flat = torch.cat([t.detach().flatten() for t in tensors])
        return F.pad(flat, (0, max(0, self.size * self.world - len(flat))))

    @torch.no_grad()
    def step(self):
        grad = self.flatten([p.grad for p in self.params])
        dist.all_reduce(grad)
        self.master.grad = grad[self.span] / self.world
        self.inner.step()
        flat = self.flatten(self.params)
        dist.all_gather(list(flat.chunk(self.world)), self.master.detach())
        offset = 0
        for p in self.params:
            p.copy_(flat[offset : offset + p.numel()].view_as(p))
            offset += p.numel()
            p.grad = None


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 2))
opt = ShardedAdam(model.parameters())
torch.manual_seed(7 + dist.get_rank())
for _ in range(40):
    x = torch.randn(16, 6)
    F.mse_loss(model(x), x[:, :2] + 1).backward()
    opt.step()
print(dist.get_rank(), "weights", sum(p.sum().item() for p in model.parameters()))
dist.destroy_process_group()
