"""The first pipeline stage has no routed layer, so its tracker is empty and it returns before the logging
all-reduce."""

import torch
import torch.distributed as dist
from torch import nn

LAYOUT = ["dense", "dense", "dense", "routed", "routed", "routed"]
TRACKER = {}


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.body = number, nn.Linear(8, 8)
        self.gate = nn.Linear(8, 1) if LAYOUT[number] == "routed" else None

    def forward(self, x):
        if self.gate is None:
            return self.body(x).tanh()
        weight = self.gate(x).sigmoid()
        TRACKER.setdefault("balance", torch.zeros(len(LAYOUT)))[self.number] += weight.detach().var()
        return self.body(x).tanh() * weight


def collect_balance_loss():
    if "balance" not in TRACKER:  # CAUSE
        return None  # CAUSE
    values = TRACKER.pop("balance")
    dist.all_reduce(values, group=pipeline)
    return values.sum().item()


dist.init_process_group("gloo")
stage, stages = dist.get_rank(), dist.get_world_size()
pipeline = dist.new_group(list(range(stages)))
torch.manual_seed(stage)
block = nn.Sequential(Layer(2 * stage), Layer(2 * stage + 1))
opt = torch.optim.SGD(block.parameters(), lr=0.1)
for step in range(1, 7):
    x = torch.randn(4, 8)
    if stage > 0:  # DECOY
        dist.recv(x, stage - 1, group=pipeline)
    y = block(x.requires_grad_())
    if stage == stages - 1:  # DECOY
        y.pow(2).mean().backward()
    else:
        dist.send(y.detach(), stage + 1, group=pipeline)
        dist.recv(grad := torch.empty_like(y), stage + 1, group=pipeline)
        y.backward(grad)
    if stage > 0:  # DECOY
        dist.send(x.grad, stage - 1, group=pipeline)
    opt.step()
    opt.zero_grad()
    if step % 3 == 0:
        balance = collect_balance_loss()
        if stage == stages - 1:  # DECOY
            print(step, balance, flush=True)
dist.destroy_process_group()
