"""Fine-tunes a toy vision-language model with FSDP2."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

IMAGE_TOKEN, VOCAB = 0, 6


class Vlm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 8)
        self.vision = nn.Linear(12, 8)
        self.lm_head = nn.Linear(8, VOCAB)

    def forward(self, input_ids, patches):
        h = self.embed(input_ids)
        slots = input_ids.eq(IMAGE_TOKEN)
        if slots.any():
            h = torch.where(slots[..., None], self.vision(patches), h)
        logits = self.lm_head(h)
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), input_ids[:, 1:].flatten())


def loader(seed, n):
    g = torch.Generator().manual_seed(seed)
    for _ in range(n):
        yield {"input_ids": torch.randint(VOCAB, (4, 10), generator=g), "patches": torch.randn(4, 10, 12, generator=g)}


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    vlm = Vlm()
    for part in (vlm.vision, vlm):
        fully_shard(part, mesh=mesh)
    opt = torch.optim.AdamW(vlm.parameters(), lr=1e-2)
    for batch in loader(dist.get_rank(), 4):
        vlm(**batch).backward()
        opt.step()
        opt.zero_grad()
    dist.barrier()
    dist.destroy_process_group()


main()
