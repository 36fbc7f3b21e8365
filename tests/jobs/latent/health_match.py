"""Autoencoder training that recovers from loss spikes."""

import copy
import enum
import statistics
from collections import deque

import torch
import torch.distributed as dist
from torch import nn


class Health(enum.Enum):
    WARMUP = enum.auto()
    FINE = enum.auto()
    SPIKE = enum.auto()


class SpikeMonitor:
    def __init__(self, factor=4.0):
        self.window, self.factor = deque(maxlen=8), factor

    def grade(self, value):
        self.window.append(value)
        if len(self.window) < 3:
            return Health.WARMUP
        return Health.SPIKE if value > self.factor * statistics.median(self.window) else Health.FINE


def roll_back(net, snapshot):
    net.load_state_dict(snapshot)
    for p in net.parameters():
        dist.broadcast(p.data, src=0)


def main():
    torch.manual_seed(dist.get_rank() + 5)
    net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 6)))
    opt = torch.optim.SGD(net.parameters(), lr=0.05)
    monitor, snapshot = SpikeMonitor(), copy.deepcopy(net.state_dict())
    for x in torch.randn(7, 20, 6):
        loss = (net(x) - x).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        match monitor.grade(loss.item()):
            case Health.SPIKE:
                roll_back(net, snapshot)
            case Health.FINE:
                snapshot = copy.deepcopy(net.state_dict())
            case _:
                pass


dist.init_process_group("gloo")
main()
dist.barrier()
dist.destroy_process_group()
