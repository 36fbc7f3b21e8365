import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 12)).eval()
    student = DDP(nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 6)))
    opt = torch.optim.Adam(student.parameters(), lr=1e-2)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(40):
        clean = torch.randn(16, 6)
        with torch.no_grad():
            wanted = teacher(clean)
        loss = F.mse_loss(teacher(student(clean + 0.1 * torch.randn_like(clean))), wanted)
        loss.backward()
        opt.step()
        opt.zero_grad()
        teacher.zero_grad()
    print(dist.get_rank(), "weights", student.module[0].weight.sum().item())
    dist.destroy_process_group()


main()
