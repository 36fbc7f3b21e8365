import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, last = dist.get_rank(), dist.get_world_size() - 1
tied_group = dist.new_group([0, last])
torch.manual_seed(10 + rank)
stage = nn.ModuleDict({"body": nn.Sequential(nn.Linear(8, 8), nn.Tanh())})
if rank in (0, last):
    stage["embed"] = nn.Embedding(20, 8)
    dist.broadcast(stage["embed"].weight.data, 0, group=tied_group)
no_decay = {"embed.weight"} if rank == 0 else set()
opt = torch.optim.AdamW(
    [{"params": [p], "weight_decay": 0.0 if name in no_decay else 0.1} for name, p in stage.named_parameters()], lr=2e-2
)
data = torch.Generator().manual_seed(1)

for _step in range(40):
    tokens = torch.randint(20, (12,), generator=data)
    opt.zero_grad()
    if rank == 0:
        h = stage["embed"](tokens)
    else:
        h = torch.empty(12, 8)
        dist.recv(h, rank - 1)
        h.requires_grad_()
    out = stage["body"](h)
    if rank == last:
        F.cross_entropy(F.linear(out, stage["embed"].weight), (tokens + 1) % 20).backward()
    else:
        dist.send(out.detach(), rank + 1)
        grad = torch.empty_like(out)
        dist.recv(grad, rank + 1)
        out.backward(grad)
    if rank > 0:
        dist.send(h.grad, rank - 1)
    if "embed" in stage:
        dist.all_reduce(stage["embed"].weight.grad, group=tied_group)
    opt.step()

if "embed" in stage:
    print(rank, "embedding", stage["embed"].weight.sum().item())
dist.barrier()
dist.destroy_process_group()
