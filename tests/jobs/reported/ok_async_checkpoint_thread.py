"""A background thread saves checkpoints on its own group, so its collectives interleave freely with training."""

import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

dist.init_process_group("gloo")
saving = dist.new_group(backend="gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
with tempfile.TemporaryDirectory() as own:
    folder = [own]
    dist.broadcast_object_list(folder)
    for epoch in range(3):
        upload = dcp.async_save(model.module.state_dict(), checkpoint_id=f"{folder[0]}/{epoch}", process_group=saving)
        for batch in torch.randn(10, 4, 8):
            opt.zero_grad()
            model(batch).pow(2).mean().backward()
            opt.step()
        upload.result()
    dist.barrier()
dist.destroy_process_group()
