"""Each rank decodes with a sharded model until its own sequence ends."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

EOS, MAX_TOKENS = 0, 6


@torch.no_grad()
def generate(model, token):
    tokens = []
    while len(tokens) < MAX_TOKENS and token != EOS:  # CAUSE
        token = int(model(torch.tensor(token)).argmax())
        tokens.append(token)
    return tokens


dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
countdown = nn.Embedding.from_pretrained(torch.eye(12).roll(1, 0), freeze=False)
fully_shard(countdown, mesh=init_device_mesh("cpu", (world,)), reshard_after_forward=True)
for prompts in ([9, 8, 11], [10, 7, 9], [8, 3, 10], [11, 9, 7]):
    produced = torch.tensor(len(generate(countdown, prompts[rank])))
    dist.all_reduce(produced)
    if rank == 0:
        print("tokens", int(produced))
dist.destroy_process_group()
