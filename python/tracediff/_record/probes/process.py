"""Ends the recording with the process, and leaves it to the parent at a fork."""

import atexit
import functools
import os

from tracediff._record import gloo, guard, lifecycle
from tracediff._record.patches import Patches, Probe


@functools.cache
def _register_for_good() -> None:
    """Python cannot remove a fork handler. gloo's threads may hold tensors of the tap's until the process ends."""
    os.register_at_fork(after_in_child=lifecycle.leave_to_parent)
    atexit.register(guard.shielded, gloo.let_workers_finish)


def _install(patches: Patches) -> None:
    _register_for_good()
    atexit.register(lifecycle.finish)
    patches.on_removal(lambda: atexit.unregister(lifecycle.finish))


PROBE = Probe(
    "process",
    install=_install,
    changes="Registers handlers for fork and exit. Two of them stay after `record()`: Python cannot remove the "
    "one for fork, which then does nothing, and one waits for gloo's threads.",
    noticeable="On Linux a rank waits up to 5 s at exit for gloo's threads to free their tensors, since doing that "
    "during shutdown aborts the process. Those threads have no names before torch 2.5 or in conda-forge's"
    " builds, so there it does not wait.",
    is_essential=True,
)
