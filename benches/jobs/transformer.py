"""Trains a DDP transformer, and prints the CPU time of a step, that of the launchers included.

Before each step it waits for its turn on one named pipe, and afterwards passes the turn on through another.
"""

import os
import sys
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn


def cpu_seconds() -> float:
    parents = psutil.Process().parents() if dist.get_rank() == 0 else []
    launchers = parents[: [parent.pid for parent in parents].index(int(os.environ["BENCH_PID"]))] if parents else []
    return time.process_time() + sum(sum(launcher.cpu_times()[:2]) for launcher in launchers)


dist.init_process_group("gloo")
torch.manual_seed(0)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True), 4)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(256, 128), encoder, nn.Linear(128, 256)))
optimizer = torch.optim.AdamW(model.parameters())
own_turn, next_turn = (os.open(f"{pipe}{dist.get_rank()}", os.O_RDWR) for pipe in sys.argv[2:])
batch = int(sys.argv[1])


def train(steps: int) -> None:
    for tokens in torch.utils.data.DataLoader(torch.randint(256, (steps * batch, 64)), batch_size=batch):
        os.read(own_turn, 1)
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
        os.write(next_turn, b".")


steps = 100
train(10)
before = cpu_seconds()
train(steps)
used = torch.tensor((cpu_seconds() - before) / steps / dist.get_world_size())
dist.all_reduce(used)
if dist.get_rank() == 0:
    print(used.item())
dist.destroy_process_group()
