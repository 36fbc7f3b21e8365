"""Everything that the recorder hooks in torch. Hooks are installed once, and do nothing while no session records."""

import torch

from tracediff._record import cuda, groups, loaders, models, profiler, spawn, tap, training


def install() -> None:
    for module in (profiler, models, training, loaders, cuda, spawn):
        module.install()
    if torch.distributed.is_available():
        groups.install()
        tap.install()
