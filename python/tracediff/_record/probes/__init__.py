"""Every way in which the recorder enters a job. docs/probes.md is made from this list."""

import torch

from tracediff._record import child_exits, errors, lifecycle, start_up
from tracediff._record.patches import Patches
from tracediff._record.probes import (
    backward,
    collectives,
    crashes,
    cuda_graphs,
    ddp,
    dtensors,
    fsdp,
    groups,
    lines,
    loaders,
    modules,
    optimizers,
    process,
    profilers,
    samplers,
    signals,
    spawn,
    steps,
    symmetric_memory,
    waits,
    watching,
)

#: Only under `tracediff run`, and before torch is imported.
BEFORE_TORCH = (start_up.PROBE, child_exits.PROBE)
_OF_DISTRIBUTED = (groups.PROBE, collectives.PROBE, waits.PROBE, symmetric_memory.PROBE)
PROBES = (
    process.PROBE,
    *(_OF_DISTRIBUTED if torch.distributed.is_available() else ()),
    cuda_graphs.PROBE,
    spawn.PROBE,
    modules.PROBE,
    ddp.PROBE,
    fsdp.PROBE,
    backward.PROBE,
    optimizers.PROBE,
    steps.PROBE,
    loaders.PROBE,
    samplers.PROBE,
    dtensors.PROBE,
    crashes.PROBE,
    signals.PROBE,
    profilers.PROBE,
    watching.PROBE,
    lines.PROBE,
    lines.EVALUATOR,
)


def install(numbers: bool) -> Patches:
    """If a probe that is not essential fails, the recording says so and goes on."""
    patches = Patches()
    for probe in PROBES:
        try:
            if probe.install is not None and (numbers or not probe.needs_numbers):
                probe.install(patches)
        except BaseException as error:
            if probe.is_essential or errors.is_interruption(error):
                patches.remove()
                raise
            lifecycle.note_missing_hook(probe.name)
    return patches
