import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(3)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
fully_shard(net[0], mesh=mesh)
fully_shard(net, mesh=mesh)
torch.manual_seed(50 + rank)
before = net[0].weight.to_local().detach().clone()
for _it in range(30):
    x = torch.randn(16, 8)
    net.zero_grad()
    F.mse_loss(net(x), x[:, :2]).backward()
    optimizer.step()
print(rank, "moved", (net[0].weight.to_local() - before).norm().item())
dist.destroy_process_group()
