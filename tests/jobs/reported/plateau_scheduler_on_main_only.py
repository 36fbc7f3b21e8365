import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Trainer:
    def __init__(self):
        self.rank = dist.get_rank()
        torch.manual_seed(self.rank)
        self.model = DDP(nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 1)))
        self.opt = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.5)
        self.sched = torch.optim.lr_scheduler.ReduceLROnPlateau(self.opt, patience=0, factor=0.5, threshold=0.2)
        self.val = self.batch()

    def batch(self):
        x = torch.randn(32, 6)
        return x, x[:, :1] + torch.randn(32, 1)

    @torch.no_grad()
    def validate(self):
        return F.mse_loss(self.model.module(self.val[0]), self.val[1]).item()

    def fit(self):
        for _epoch in range(6):
            for _ in range(8):
                x, y = self.batch()
                self.opt.zero_grad()
                F.mse_loss(self.model(x), y).backward()
                self.opt.step()
            if self.rank == 0:
                self.sched.step(self.validate())
            dist.barrier()
        print(self.rank, "lr", self.opt.param_groups[0]["lr"])


dist.init_process_group("gloo")
Trainer().fit()
dist.destroy_process_group()
