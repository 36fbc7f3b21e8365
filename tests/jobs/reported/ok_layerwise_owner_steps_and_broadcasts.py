import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
layers = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(dist.get_world_size())]
model = DDP(nn.Sequential(*layers))
opt = torch.optim.AdamW(layers[rank].parameters(), lr=5e-3 * 1.5**rank)
for _step in range(40):
    x = torch.randn(16, 8)
    model.zero_grad()
    F.mse_loss(model(x), x.tanh()).backward()
    opt.step()
    for owner, layer in enumerate(layers):
        for p in layer.parameters():
            dist.broadcast(p.data, owner)
print(rank, "weights", sum(p.sum().item() for p in model.parameters()))
dist.destroy_process_group()
