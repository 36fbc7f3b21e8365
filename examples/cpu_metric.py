"""Raises: a metric keeps its state on the CPU, and its group serves only CUDA tensors, as an NCCL group does."""

import torch
import torch.distributed as dist
from torchmetrics import MeanMetric

dist.init_process_group("gloo")
accuracy = MeanMetric(process_group=dist.new_group(backend="cuda:gloo"))
accuracy.update(torch.rand(8))
print(accuracy.compute())
dist.destroy_process_group()
