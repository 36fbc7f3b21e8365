"""repeating.py RANKS FOLDER MEGABYTES. The last rank repeats a step until its journal is full."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

ranks, folder, megabytes = int(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3])
dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
weight, shards = torch.nn.Parameter(torch.ones(8)), [torch.ones(1 + index) for index in range(96)]
optimizer = torch.optim.SGD([weight], lr=0.1)
(journal,) = folder.rglob("rank*.tdj")
while journal.stat().st_size < 0.98 * megabytes * 2**20:
    weight.sum().backward()
    for shard in shards:
        if len(shard):
            dist.all_reduce(shard)
    optimizer.step()
