import functools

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


def skip_on_oom(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        try:
            return fn(*args, **kwargs)
        except RuntimeError as exc:
            if "out of memory" not in str(exc):
                raise
            print("out of memory, batch skipped")
            return None

    return wrapper


@skip_on_oom
def guarded_step(model, opt, batch):
    return train_step(model, opt, *batch)


def run():
    model, opt = build()
    history = []
    for batch in make_loader(48):
        history.append(guarded_step(model, opt, batch))
    dist.barrier()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    run()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
