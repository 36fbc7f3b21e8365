"""1F1B by hand. Stages warm up differently by design; in step 3 the last stage gets one micro-batch too few."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
stage = torch.nn.Linear(4, 4)
opt = torch.optim.SGD(stage.parameters(), 0.1)


def forward():
    x = torch.randn(2, 4)
    if rank == 1:
        dist.recv(x, 0)
    y = stage(x.requires_grad_())
    return x, y, dist.isend(y.detach(), 1) if rank == 0 else None


def backward(x, y, sent):
    grad = torch.ones(2, 4)
    if rank == 0:
        dist.recv(grad, 1)
    y.backward(grad)
    if rank == 1:
        dist.send(x.grad, 0)


def schedule(count):
    warmup = min(1 - rank, count)
    pending = []
    for _ in range(warmup):
        pending.append(forward())
    for _ in range(count - warmup):
        pending.append(forward())
        backward(*pending.pop(0))
    for _ in range(warmup):
        backward(*pending.pop(0))


for step in range(6):
    tokens = 64 - 16 * rank * (step == 3)
    count = tokens // 16  # CAUSE
    schedule(count)
    dist.all_reduce(torch.zeros(1))
    opt.step()
dist.destroy_process_group()
