import signal
import threading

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


class PreemptionGuard:
    def __enter__(self):
        self.event = threading.Event()
        self.previous = signal.signal(signal.SIGUSR1, self.handle)
        return self

    def handle(self, signum, frame):
        self.event.set()

    def __exit__(self, *exc):
        signal.signal(signal.SIGUSR1, self.previous)

    def preempted(self):
        return self.event.is_set()


def run():
    model, opt = build()
    with PreemptionGuard() as guard:
        for x, y in make_loader(48):
            train_step(model, opt, x, y)
            if guard.preempted():
                break
    dist.barrier()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    run()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
