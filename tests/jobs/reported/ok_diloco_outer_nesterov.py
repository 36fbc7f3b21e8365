import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class DiLoCo:
    def __init__(self, model):
        self.model = model
        self.anchor = [p.detach().clone() for p in model.parameters()]
        self.inner = torch.optim.AdamW(model.parameters(), lr=1e-2)
        self.outer = torch.optim.SGD(self.anchor, lr=0.7, momentum=0.9, nesterov=True)

    def local_step(self, x):
        self.inner.zero_grad()
        F.mse_loss(self.model(x), x[:, :2].sin()).backward()
        self.inner.step()

    @torch.no_grad()
    def synchronize(self):
        for a, p in zip(self.anchor, self.model.parameters(), strict=False):
            a.grad = (a - p) / dist.get_world_size()
            dist.all_reduce(a.grad)
        self.outer.step()
        for a, p in zip(self.anchor, self.model.parameters(), strict=False):
            p.copy_(a)


dist.init_process_group("gloo")
torch.manual_seed(0)
trainer = DiLoCo(nn.Sequential(nn.Linear(5, 10), nn.Tanh(), nn.Linear(10, 2)))
torch.manual_seed(1 + dist.get_rank())
for _ in range(4):
    for _ in range(12):
        trainer.local_step(torch.randn(16, 5))
    trainer.synchronize()
print(dist.get_rank(), "weights", trainer.model[0].weight.sum().item())
dist.destroy_process_group()
