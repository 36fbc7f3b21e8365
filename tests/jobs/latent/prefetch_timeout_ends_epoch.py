"""Click-through model fed by a background prefetcher."""

import queue
import threading

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Prefetcher:
    def __init__(self, batches, seed, timeout=30.0):
        self.batches, self.timeout = batches, timeout
        self.queue = queue.Queue()
        self.worker = threading.Thread(target=self._fill, args=(seed,), daemon=True)
        self.worker.start()

    def _fill(self, seed):
        g = torch.Generator().manual_seed(seed)
        for _ in range(self.batches):
            ids = torch.randint(0, 100, (16, 4), generator=g)
            self.queue.put((ids, (ids[:, :1] % 2).float()))

    def __iter__(self):
        for _ in range(self.batches):
            try:
                batch = self.queue.get(timeout=self.timeout)
            except queue.Empty:
                print("input pipeline stalled, ending the epoch")
                return
            yield batch


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Embedding(100, 4), nn.Flatten(), nn.Linear(16, 1)))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    for epoch in range(2):
        source = Prefetcher(4, seed=10 * epoch + dist.get_rank())
        for ids, clicked in source:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(ids), clicked).backward()
            optimizer.step()
        source.worker.join()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
