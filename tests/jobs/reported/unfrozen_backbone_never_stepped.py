import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def average_gradients(model):
    for p in model.parameters():
        if p.grad is not None:
            dist.all_reduce(p.grad)
            p.grad /= dist.get_world_size()


def finetune(backbone, head, steps, warmup):
    model = nn.Sequential(backbone, nn.Tanh(), head)
    backbone.requires_grad_(False)
    trainable = [p for p in model.parameters() if p.requires_grad]
    opt = torch.optim.AdamW(trainable, lr=1e-2)
    for step in range(steps):
        if step == warmup:
            backbone.requires_grad_(True)
        x = torch.randn(16, 10)
        model.zero_grad()
        F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
        average_gradients(model)
        opt.step()


dist.init_process_group("gloo")
torch.manual_seed(0)
backbone, head = nn.Linear(10, 12), nn.Linear(12, 4)
start = backbone.weight.detach().clone()
torch.manual_seed(1 + dist.get_rank())
finetune(backbone, head, steps=55, warmup=10)
print(dist.get_rank(), "moved", (backbone.weight - start).norm().item())
dist.destroy_process_group()
