"""Each rank creates only the groups it belongs to, and the two teams then do different amounts of work."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
first = rank // 2 * 2
team = dist.new_group([first, first + 1], use_local_synchronization=True)
across = dist.new_group([rank % 2, rank % 2 + 2], use_local_synchronization=True)
for _ in range(4):
    value = torch.ones(4)
    if first == 0:
        for _ in range(3):
            dist.all_reduce(value, group=team)
    else:
        dist.broadcast(value, src=first, group=team)
    dist.all_reduce(value, group=across)
    assert value.eq(9).all()
dist.barrier()
dist.destroy_process_group()
