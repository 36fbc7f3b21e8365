import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 4)
        self.decoder = nn.Linear(4, 6)
        self.register_buffer("codebook", torch.randn(8, 4))

    def forward(self, x):
        z = self.encoder(x)
        with torch.no_grad():
            onehot = F.one_hot(torch.cdist(z, self.codebook).argmin(1), 8).float()
            q = onehot @ self.codebook
            counts, sums = onehot.sum(0), onehot.T @ z
            dist.all_reduce(counts)
            used = counts > 0
            self.codebook[used] = 0.9 * self.codebook[used] + 0.1 * sums[used] / counts[used, None]
        return F.mse_loss(self.decoder(z + (q - z).detach()), x) + 0.25 * F.mse_loss(z, q)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = DDP(Quantizer(), broadcast_buffers=False)
    opt = torch.optim.Adam(model.parameters(), lr=1e-2)
    torch.manual_seed(20 + dist.get_rank())
    for _ in range(45):
        opt.zero_grad()
        model(torch.randn(32, 6)).backward()
        opt.step()
    print(dist.get_rank(), "codebook", model.module.codebook.sum().item())
    dist.destroy_process_group()


main()
