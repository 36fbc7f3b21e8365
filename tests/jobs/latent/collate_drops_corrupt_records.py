import json

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_dataset(n):
    x = torch.randn(n, 4, generator=torch.Generator().manual_seed(n))
    return TensorDataset(x, x.sum(1, keepdim=True))


def build(module=None):
    model = DDP(nn.Linear(4, 1) if module is None else module)
    return model, torch.optim.SGD(model.parameters(), lr=0.05)


def train_step(model, opt, x, y):
    opt.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    opt.step()
    return loss.item()


class JsonRecords(torch.utils.data.Dataset):
    def __init__(self, n):
        self.lines = [json.dumps({"x": x.tolist(), "y": y.tolist()}) for x, y in make_dataset(n)]

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, i):
        try:
            record = json.loads(self.lines[i])
        except ValueError:
            return None
        return torch.tensor(record["x"]), torch.tensor(record["y"])


def collate(items):
    items = [item for item in items if item is not None]
    return torch.utils.data.default_collate(items) if items else None


def run():
    dataset = JsonRecords(16)
    loader = DataLoader(dataset, batch_size=2, sampler=DistributedSampler(dataset), collate_fn=collate)
    model, opt = build()
    for batch in loader:
        if batch is None:
            continue
        train_step(model, opt, *batch)
    dist.barrier()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    run()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
