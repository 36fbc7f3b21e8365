"""One pass of language modelling over packed documents."""

import random

import torch
import torch.distributed as dist
from torch import nn

END = [0]


def documents(shard, count=12):
    rng = random.Random(shard)
    for _ in range(count):
        yield [rng.randrange(1, 16) for _ in range(rng.randint(10, 14))]


def pack(docs, block):
    pending = []
    for doc in docs:
        pending += doc + END
        while len(pending) >= block:
            yield torch.tensor(pending[:block])
            del pending[:block]


def train(blocks):
    lm = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16)))
    opt = torch.optim.Adagrad(lm.parameters(), lr=0.1)
    steps = 0
    for ids in blocks:
        nn.functional.cross_entropy(lm(ids[:-1]), ids[1:]).backward()
        opt.step()
        opt.zero_grad()
        steps += 1
    return steps


dist.init_process_group("gloo")
torch.manual_seed(0)
print("steps", train(pack(documents(dist.get_rank()), block=36)))
dist.barrier()
dist.destroy_process_group()
