import tempfile
from pathlib import Path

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


def local_mean(cache_dir, loader):
    path = Path(cache_dir) / "mean.pt"
    if path.is_file():
        return torch.load(path)
    mean = torch.cat([x for x, _ in loader]).mean(0)
    torch.save(mean, path)
    return mean


def run():
    loader = make_loader(32)
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as scratch:
        mean = local_mean(scratch, loader)
    dist.all_reduce(mean)
    mean /= dist.get_world_size()
    model, opt = build()
    for x, y in loader:
        train_step(model, opt, x - mean, y)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    run()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
