"""A parameter server answers whichever worker asks next, and the workers ask different numbers of times."""

import torch
import torch.distributed as dist

PUSH, PULL = 1, 2

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
weights, message = torch.zeros(4), torch.zeros(5)
if rank == 0:
    working = world - 1
    while working:
        worker = dist.recv(message, tag=PUSH)
        if message[-1]:
            working -= 1
            continue
        weights += message[:-1]
        dist.send(weights, worker, tag=PULL)
else:
    for _ in range(2 * rank):
        dist.send(torch.tensor([1.0, 1.0, 1.0, 1.0, 0.0]), 0, tag=PUSH)
        dist.recv(weights, 0, tag=PULL)
    dist.send(torch.ones(5), 0, tag=PUSH)
dist.broadcast(weights, 0)
assert weights.eq(world * (world - 1)).all()
dist.barrier()
dist.destroy_process_group()
