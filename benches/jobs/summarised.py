"""summarised.py LAYERS WIDTH TOKENS STEPS. It prints the median CPU seconds of a step."""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

layers, width, tokens, steps = map(int, sys.argv[1:])
if ranks := int(os.environ.get("WORLD_SIZE", 0)):
    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
torch.manual_seed(0)
model = nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layers)))
optimizer, seconds = torch.optim.AdamW(model.parameters()), []
for _ in range(steps):
    began = time.process_time()
    model(torch.randn(4, tokens // 4, width)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    seconds.append(time.process_time() - began)
print(statistics.median(seconds))
