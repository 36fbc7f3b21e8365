"""Trains with all that has crashed profilers, for some minutes, and prints its memory after each tenth."""

import sys
import threading
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn


def keep_a_range_open() -> None:
    while not done.is_set():
        with torch.profiler.record_function("background"):
            time.sleep(0.01)


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1)))
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(400, 16), batch_size=4, num_workers=1, multiprocessing_context="fork")
done, steps = threading.Event(), 0
background = threading.Thread(target=keep_a_range_open)
background.start()
for _ in range(10):
    until, late = time.monotonic() + 6 * float(sys.argv[1]), torch.zeros(1)
    while not late:
        for batch in loader:
            steps += 1
            # A shape that seldom recurs must not fill any table.
            work = dist.all_reduce(torch.zeros(1 + steps % 50_000), async_op=True)
            model(batch).sum().backward()
            optimizer.step()
            work.wait()
            time.sleep(0.01)
        late.fill_(time.monotonic() > until)
        dist.all_reduce(late)
    if dist.get_rank() == 0:
        print(psutil.Process().memory_info().rss >> 20, flush=True)
done.set()
background.join()
dist.destroy_process_group()
