"""It prints the CPU seconds that the calling thread takes for an all_reduce on NCCL."""

import statistics
import time

import torch
import torch.distributed as dist

device = torch.device("cuda", 0)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
data, seconds = torch.zeros(8, device=device), []
for _ in range(60):
    began = time.thread_time()
    for _ in range(200):
        dist.all_reduce(data)
    seconds.append((time.thread_time() - began) / 200)
    torch.cuda.synchronize()
print(statistics.median(seconds[10:]))
dist.destroy_process_group()
