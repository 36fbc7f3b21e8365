"""Ranks reduce their statistics in the order of a set, so one rank takes a maximum where the others sum."""

import torch
import torch.distributed as dist

# These ids collide in a small set, so its order follows insertion. String keys would vary with the hash seed.
TOKENS, LONGEST = 8, 16
OPS = {TOKENS: dist.ReduceOp.SUM, LONGEST: dist.ReduceOp.MAX}

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
events = torch.tensor([TOKENS, LONGEST]).repeat(world, 6, 1)
events[2, 3] = events[2, 3].flip(0)
for step, updated in enumerate(events[rank].tolist()):
    stats = {TOKENS: torch.tensor(100.0), LONGEST: torch.tensor(10.0 + rank)}
    for key in set(updated):  # CAUSE
        dist.all_reduce(stats[key], op=OPS[key])  # CAUSE
    print(f"rank {rank} step {step} tokens {stats[TOKENS]} longest {stats[LONGEST]}")
dist.barrier()
dist.destroy_process_group()
