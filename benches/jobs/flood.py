"""Issues collectives and nothing else, and prints its memory after each tenth."""

import sys

import psutil
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
tensor = torch.zeros(4)
for _ in range(10):
    for _ in range(int(sys.argv[1]) // 10):
        dist.all_reduce(tensor)
    print(psutil.Process().memory_info().rss >> 20, flush=True)
dist.destroy_process_group()
