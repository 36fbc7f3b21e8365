"""Per-class accuracy of a classifier."""

from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass
class Meter:
    total: float = 0.0
    count: int = 0

    def update(self, value):
        self.total += value
        self.count += 1

    def global_average(self):
        pair = torch.tensor([self.total, self.count], dtype=torch.float64)
        dist.all_reduce(pair)
        return (pair[0] / pair[1]).item()


@torch.inference_mode()
def validate(classifier, loader):
    meters = defaultdict(Meter)
    for images, labels in loader:
        guesses = classifier(images).argmax(1)
        for guess, label in zip(guesses.tolist(), labels.tolist(), strict=False):
            meters[f"acc/{label}"].update(guess == label)
    return {name: meters[name].global_average() for name in sorted(meters)}


dist.init_process_group("gloo")
torch.manual_seed(0)
classifier = torch.nn.Linear(10, 4).eval()
torch.manual_seed(1 + dist.get_rank())
report = validate(classifier, [(torch.randn(12, 10), torch.randint(4, (12,))) for _ in range(3)])
if dist.get_rank() == 0:
    print(report)
dist.barrier()
dist.destroy_process_group()
