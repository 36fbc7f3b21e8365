import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_loader():
    x = torch.randn(96, 5, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(x, x.sum(1, keepdim=True))
    sampler = DistributedSampler(data, shuffle=True)
    return DataLoader(data, batch_sampler=torch.utils.data.BatchSampler(sampler, 6, True))


def main():
    dist.init_process_group("gloo")
    model = DDP(nn.Linear(5, 1))
    opt = torch.optim.SGD(model.parameters(), lr=0.02)
    loader = make_loader()
    firsts = []
    for epoch in range(5):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for i, (x, y) in enumerate(loader):
            if i == 0:
                firsts.append(round(y[0].item(), 2))
            opt.zero_grad()
            F.mse_loss(model(x), y).backward()
            opt.step()
    print(dist.get_rank(), firsts)
    dist.destroy_process_group()


main()
