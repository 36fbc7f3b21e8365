"""Train a per-pixel classifier and report its mean IoU."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def make_tiles(count):
    masks = torch.randint(0, 4, (count, 6, 6))
    return torch.randn(count, 3, 6, 6) + masks[:, None].float(), masks


def confusion(prediction, target):
    classes = int(max(prediction.max(), target.max())) + 1
    counts = torch.bincount(target * classes + prediction, minlength=classes**2)
    return counts.reshape(classes, classes)


@torch.no_grad()
def mean_iou(net, images, masks):
    matrix = confusion(net(images).argmax(1).flatten(), masks.flatten())
    dist.all_reduce(matrix)
    hits = matrix.diag()
    union = matrix.sum(0) + matrix.sum(1) - hits
    return (hits / union.clamp(min=1)).mean().item()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(60 + dist.get_rank())
    model = DDP(nn.Conv2d(3, 4, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    validation = make_tiles(4)
    for epoch in range(3):
        for _ in range(2):
            images, masks = make_tiles(4)
            optimizer.zero_grad()
            F.cross_entropy(model(images), masks).backward()
            optimizer.step()
        score = mean_iou(model.module, *validation)
        if dist.get_rank() == 0:
            print(f"epoch {epoch} mIoU {score:.3f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
