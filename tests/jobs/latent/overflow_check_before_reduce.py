"""Data parallel regression with dynamic loss scaling and explicit averaging."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class LossScaler:
    def __init__(self, scale=1024.0):
        self.scale = scale

    def unscale(self, params):
        for p in params:
            p.grad.div_(self.scale)
            if not torch.isfinite(p.grad).all():
                self.scale /= 2
                return False
        return True


def average_gradients(params):
    for p in params:
        dist.all_reduce(p.grad)
        p.grad /= dist.get_world_size()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 1))
    params = list(net.parameters())
    optimizer = torch.optim.SGD(params, lr=0.05, momentum=0.9)
    scaler = LossScaler()
    torch.manual_seed(dist.get_rank() + 1)
    for step in range(6):
        x = torch.randn(16, 10)
        loss = F.smooth_l1_loss(net(x), x[:, :3].sum(1, keepdim=True))
        optimizer.zero_grad()
        (loss * scaler.scale).backward()
        usable = scaler.unscale(params)
        if usable:
            average_gradients(params)
            optimizer.step()
        print(f"step {step} loss {loss.item():.4f} scale {scaler.scale}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
