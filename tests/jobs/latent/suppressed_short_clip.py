"""Predicts the next audio sample from the voiced part of each clip."""

from contextlib import suppress

import torch
import torch.distributed as dist
from torch import nn

WINDOW = 8


class ClipTooShort(ValueError):
    pass


def frames(wave):
    voiced = wave[wave.abs() > 0.3]
    if voiced.numel() <= WINDOW:
        raise ClipTooShort(voiced.numel())
    windows = voiced.unfold(0, WINDOW + 1, 1)
    return windows[:, :-1], windows[:, -1:]


class Recipe:
    def __init__(self):
        self.model = nn.parallel.DistributedDataParallel(nn.Linear(WINDOW, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def fit_batch(self, past, future):
        self.optimizer.zero_grad()
        nn.functional.l1_loss(self.model(past), future).backward()
        self.optimizer.step()

    def fit(self, clips):
        for wave in clips:
            with suppress(ClipTooShort):
                self.fit_batch(*frames(wave))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank() + 20)
    Recipe().fit(torch.randn(5, 24))
    dist.barrier()
    dist.destroy_process_group()
