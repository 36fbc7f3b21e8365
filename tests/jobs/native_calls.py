"""native_calls.py FOLDER. Repeats each kind of call that the native kernel reads, for tests/memcheck.sh."""

import sys

import torch
import torch.distributed as dist

import tracediff
from tracediff import _core

with tracediff.record(sys.argv[1]):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    for step in range(6):
        own, metrics = torch.ones(2 + step), {"loss": torch.ones(1), "größe": torch.ones(2)}
        model(torch.ones(2, 8)).sum().backward()
        for name in metrics:
            dist.all_reduce(metrics[name], dist.ReduceOp.MAX)
        dist.broadcast(own, 0, async_op=True).wait()
        dist.all_gather([torch.empty_like(own)], own)
        dist.all_gather_into_tensor(torch.empty_like(own), own)
        dist.all_to_all_single(torch.empty_like(own), own, [len(own)], [len(own)])
        dist.barrier()
    assert _core.latest_native_call()[0], "the native kernel was not in use"
    dist.destroy_process_group()
