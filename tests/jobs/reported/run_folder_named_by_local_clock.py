"""Every rank names the run's folder by its own clock; the rank that loaded slowly looks for the plan in
another folder."""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def load_model(seconds):
    time.sleep(seconds)
    return nn.Linear(8, 2)


dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
start = [int(time.time()) + 2]
dist.broadcast_object_list(start)
model = load_model(start[0] - time.time() + [0.1, 0.1, 1.5][rank])
folder = Path("results") / time.strftime("%Y%m%d_%H%M%S")  # CAUSE
folder.mkdir(parents=True, exist_ok=True)
if rank == 0:  # DECOY
    (folder / "plan.json").write_text(json.dumps(list(range(12))))
dist.barrier()
scenes = json.loads((folder / "plan.json").read_text())[rank::world]  # CAUSE
with torch.no_grad():
    total = sum(model(torch.full((8,), float(scene))).sum() for scene in scenes)
dist.all_reduce(total)
print(rank, total.item())
dist.destroy_process_group()
