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


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.cls, self.box = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 4)

    def forward(self, x):
        h = self.backbone(x).relu()
        return self.cls(h), self.box(h)


def criterion(logits, boxes, x, y):
    positive = y.squeeze(1) > -1.0
    cls_loss = F.binary_cross_entropy_with_logits(logits.squeeze(1), positive.float())
    if positive.any():  # noqa: SIM108
        box_loss = F.l1_loss(boxes[positive], x[positive])
    else:
        box_loss = boxes.sum() * 0.0
    return cls_loss + box_loss


def run():
    model, opt = build(Detector())
    for x, y in make_loader(64, batch_size=8):
        opt.zero_grad()
        criterion(*model(x), x, y).backward()
        opt.step()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    run()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
