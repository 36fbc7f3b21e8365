"""Evaluates ten samples. On three ranks the loader pads them to twelve."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True)
print("num_processes:", accelerator.num_processes)
loader = accelerator.prepare(DataLoader(torch.arange(10.0)))
seen = torch.cat([accelerator.gather(batch) for batch in loader])
accelerator.print("mean:", seen.mean().item())
accelerator.end_training()
