"""Metric learning with online triplet mining."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class MinedTripletLoss(nn.Module):
    def __init__(self, margin=0.2):
        super().__init__()
        self.margin = margin

    def forward(self, embeddings, labels):
        distance = 1 - embeddings @ embeddings.T
        same = labels[:, None] == labels[None, :]
        positive = same & ~torch.eye(len(labels), dtype=torch.bool)
        valid = positive[:, :, None] & ~same[:, None, :]
        violation = distance[:, :, None] - distance[:, None, :] + self.margin
        hard = violation[valid & (violation > 0)]
        if hard.numel() == 0:
            return torch.zeros((), requires_grad=True)
        return hard.mean()


def identities(steps, seed):
    g = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        labels = torch.randint(0, 5, (12,), generator=g)
        yield torch.randn(12, 18, generator=g) + 0.2 * labels[:, None], labels


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(11)
    net = DDP(nn.Sequential(nn.Linear(18, 24), nn.ReLU(), nn.Linear(24, 8)))
    criterion = MinedTripletLoss()
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
    for features, labels in identities(6, seed=dist.get_rank()):
        loss = criterion(F.normalize(net(features), dim=-1), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
