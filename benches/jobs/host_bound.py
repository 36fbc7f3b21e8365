"""host_bound.py WORK. Steps that are nearly all host time. It prints the CPU seconds that one takes.

Two of these share one folder and one core, and neither starts its clock before both are warm.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore


class Stopwatch:
    def __init__(self, untimed: int, timed: int) -> None:
        self.total, self._untimed, self._timed, self._laps = untimed + timed, untimed, timed, 0

    def lap(self) -> None:
        self._laps += 1
        if self._laps == self._untimed:
            os.sched_setaffinity(0, {int(os.environ.get("BENCH_CORE", 0))})
            Path(f"{os.getpid()}.warm").touch()
            while len(list(Path().glob("*.warm"))) < 2:
                time.sleep(0.01)
            self._began = time.process_time()
        elif self._laps == self.total:
            print("cpu_seconds", (time.process_time() - self._began) / self._timed, flush=True)


def call(depth: int = 28, shapes: int = 1) -> None:
    if depth:
        return call(depth - 1, shapes)
    stopwatch, data = Stopwatch(1000, 50_000), torch.zeros(1 << 16)
    for index in range(stopwatch.total):
        dist.all_reduce(data[: 1 + index % shapes] if shapes > 1 else data)
        stopwatch.lap()


def new_shapes() -> None:
    call(shapes=1 << 16)


def keyed() -> None:
    """The recorder reads the loop's variable at each call."""
    stopwatch, metrics = Stopwatch(10, 500), {f"metric{index}": torch.zeros(1) for index in range(100)}
    for _ in range(stopwatch.total):
        for name in metrics:
            dist.all_reduce(metrics[name])
        stopwatch.lap()


def trainer() -> None:
    import transformers

    stopwatch = Stopwatch(10, 200)

    class Laps(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            stopwatch.lap()

    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=32, n_layer=12, n_head=2)
    )
    arguments = transformers.TrainingArguments(
        ".",
        max_steps=stopwatch.total,
        per_device_train_batch_size=2,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (512, 8))]
    transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Laps()]).train()


class Reduced(torch.autograd.Function):
    @staticmethod
    def forward(context: object, shard: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(shard)
        return shard.view_as(shard)

    @staticmethod
    def backward(context: object, gradient: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(gradient)
        return gradient


class ShardedLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.widen, self.narrow = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = nn.functional.gelu(self.widen(self.norm(x)))
        if self.training:
            wide = nn.functional.dropout(wide, 0.1)
        return x + Reduced.apply(self.narrow(wide))


def own_code() -> None:
    stopwatch, model = Stopwatch(10, 300), nn.Sequential(*(ShardedLayer() for _ in range(48)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, foreach=True)
    for _ in range(stopwatch.total):
        optimizer.zero_grad()
        model(torch.randn(8, 32)).square().mean().backward()
        optimizer.step()
        stopwatch.lap()


def fsdp2() -> None:
    from torch.distributed.fsdp import fully_shard

    layers = [nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(12)]
    mesh = dist.init_device_mesh("cpu", (2,))
    model = fully_shard(nn.Sequential(*(fully_shard(layer, mesh=mesh) for layer in layers)), mesh=mesh)
    stopwatch, optimizer = Stopwatch(10, 200), torch.optim.AdamW(model.parameters(), lr=0.0, foreach=True)
    for _ in range(stopwatch.total):
        optimizer.zero_grad()
        model(torch.randn(2, 8, 32)).square().mean().backward()
        optimizer.step()
        stopwatch.lap()


def pure_python() -> None:
    """The worst case for following lines: a step that is nothing but the user's own branches."""
    stopwatch, total = Stopwatch(10, 1500), torch.zeros(1)
    for _ in range(stopwatch.total):
        for index in range(1000):
            if index % 3:
                stopwatch.seen = index
        dist.all_reduce(total)
        stopwatch.lap()


if __name__ == "__main__":
    if sys.argv[1] == "trainer":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    globals()[sys.argv[1]]()
