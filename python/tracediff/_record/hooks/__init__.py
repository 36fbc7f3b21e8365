"""Everything that the recorder hooks. Hooks are installed once, and do nothing while no session records."""

import torch

from tracediff._record import errors, lifecycle
from tracediff._record.hooks import (
    backward,
    collectives,
    cuda_graphs,
    ddp,
    dtensors,
    fsdp,
    groups,
    loaders,
    modules,
    optimizers,
    process,
    profilers,
    samplers,
    signals,
    spawn,
    symmetric_memory,
)

#: Without these a recording would mislead, so if one fails there is none.
ESSENTIAL = (process, groups, collectives) if torch.distributed.is_available() else (process,)
#: If one of these fails, the recording says so and goes on.
OPTIONAL = (
    profilers,
    signals,
    modules,
    ddp,
    fsdp,
    backward,
    optimizers,
    loaders,
    samplers,
    dtensors,
    cuda_graphs,
    spawn,
    symmetric_memory,
)

_installed: set[object] = set()


def install() -> None:
    for hook in (*ESSENTIAL, *OPTIONAL):
        try:
            if hook not in _installed:
                hook.install()
        except Exception as error:
            if hook in ESSENTIAL or errors.is_interruption(error):
                raise
            lifecycle.note_missing_hook(hook.__name__.rpartition(".")[2])
        _installed.add(hook)
