import copy
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_dataset(n):
    x = torch.randn(n, 4, generator=torch.Generator().manual_seed(n))
    return TensorDataset(x, x.sum(1, keepdim=True))


def make_loader(n, batch_size=4):
    dataset = make_dataset(n)
    return DataLoader(dataset, batch_size=batch_size, sampler=DistributedSampler(dataset))


def train_step(model, opt, x, y):
    opt.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    opt.step()
    return loss.item()


class Plateau:
    def __init__(self, patience):
        self.patience = patience
        self.best = math.inf
        self.bad_epochs = 0

    def update(self, value):
        if value < self.best - 1e-4:
            self.best, self.bad_epochs = value, 0
        else:
            self.bad_epochs += 1

    @property
    def exhausted(self):
        return self.bad_epochs >= self.patience


class Trainer:
    def __init__(self):
        self.model = DDP(nn.Linear(4, 1))
        self.opt = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.train_loader = make_loader(32)
        self.val_loader = make_loader(16)
        self.plateau = Plateau(patience=2)
        self.snapshot = copy.deepcopy(self.model.state_dict())

    @torch.no_grad()
    def validate(self):
        losses = [F.mse_loss(self.model.module(x), y).item() for x, y in self.val_loader]
        return sum(losses) / len(losses)

    def rollback(self):
        self.model.load_state_dict(self.snapshot)
        for p in self.model.parameters():
            dist.broadcast(p.data, src=0)

    def fit(self, epochs):
        for _ in range(epochs):
            for x, y in self.train_loader:
                train_step(self.model, self.opt, x, y)
            self.plateau.update(self.validate())
            if self.plateau.exhausted:
                self.rollback()


def run():
    Trainer().fit(4)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    run()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
