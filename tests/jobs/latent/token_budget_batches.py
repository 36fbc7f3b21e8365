import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler, TensorDataset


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


def token_batches(samples, max_tokens):
    batch, tokens = [], 0
    for x, y in samples:
        batch.append((x, y))
        tokens += int((x != 0).sum())
        if tokens >= max_tokens:
            yield torch.utils.data.default_collate(batch)
            batch, tokens = [], 0


def run():
    model, opt = build()
    dataset = make_dataset(32)
    samples = [dataset[i] for i in DistributedSampler(dataset)]
    for x, y in token_batches(samples, max_tokens=16):
        train_step(model, opt, x, y)
    dist.barrier()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    run()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
