"""Only rank 0 restores the step counter, so its gradient accumulation windows are out of phase."""

import contextlib
import io

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
net = nn.Linear(8, 1)
checkpoint = io.BytesIO()
torch.save({"model": net.state_dict(), "step": 102}, checkpoint)
checkpoint.seek(0)
step = 0
if rank == 0:  # CAUSE
    state = torch.load(checkpoint)
    net.load_state_dict(state["model"])
    step = state["step"]  # CAUSE
model = nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(14, 4, 8):
    step += 1
    update = step % 4 == 0  # CAUSE
    with contextlib.nullcontext() if update else model.no_sync():  # CAUSE
        model(batch).pow(2).mean().backward()
    if update:
        opt.step()
        opt.zero_grad()
dist.barrier()
dist.destroy_process_group()
