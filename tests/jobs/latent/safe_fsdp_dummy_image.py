"""A captioner under FSDP2, on a mix of samples with and without pictures."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.text, self.out = nn.Linear(10, 6), nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, words, pictures, has_picture):
        h = self.text(words)
        if has_picture.any():
            h = h + self.tower(pictures) * has_picture[:, None]
        else:
            h = h + 0.0 * self.tower(pictures.new_zeros(1, 10)).sum()
        return self.out(h.tanh())


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net, mesh = Captioner(), init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(net.tower, mesh=mesh)
    fully_shard(net, mesh=mesh)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    torch.manual_seed(70 + dist.get_rank())
    for _ in range(4):
        logits = net(torch.randn(8, 4), torch.randn(8, 10), torch.rand(8) < 0.6)
        nn.functional.cross_entropy(logits, torch.randint(2, (8,))).backward()
        opt.step()
        opt.zero_grad()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
