import io
from dataclasses import dataclass
from datetime import datetime, timedelta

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


def build(module=None):
    model = DDP(nn.Linear(4, 1) if module is None else module)
    return model, torch.optim.SGD(model.parameters(), lr=0.05)


def train_step(model, opt, x, y):
    opt.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    opt.step()
    return loss.item()


@dataclass
class Config:
    epochs: int = 2
    save_every: timedelta = timedelta(minutes=20)


class TimedCheckpoint:
    def __init__(self, interval):
        self.interval = interval
        self.last = datetime.now()

    def due(self):
        return datetime.now() - self.last >= self.interval

    def on_batch_end(self, model):
        if not self.due():
            return
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), io.BytesIO())
        dist.barrier()
        self.last = datetime.now()


def run():
    cfg = Config()
    model, opt = build()
    callbacks = [TimedCheckpoint(cfg.save_every)]
    for _ in range(cfg.epochs):
        for x, y in make_loader(32):
            train_step(model, opt, x, y)
            for cb in callbacks:
                cb.on_batch_end(model)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    run()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
