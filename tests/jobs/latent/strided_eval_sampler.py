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


class EvalSampler(torch.utils.data.Sampler):
    def __init__(self, dataset):
        self.indices = list(range(dist.get_rank(), len(dataset), dist.get_world_size()))

    def __iter__(self):
        return iter(self.indices)

    def __len__(self):
        return len(self.indices)


@torch.no_grad()
def evaluate(model, dataset):
    total = 0.0
    loader = DataLoader(dataset, batch_size=1, sampler=EvalSampler(dataset))
    for x, y in loader:
        loss = F.mse_loss(model(x), y)
        dist.all_reduce(loss)
        total += loss.item()
    return total / len(dataset)


def run():
    model, opt = build()
    for x, y in make_loader(16):
        train_step(model, opt, x, y)
    print(evaluate(model.module, make_dataset(10)))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    run()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
