"""Arms the recorder in a process that has torch, or says why it cannot."""

import importlib
import sys

from tracediff._record import errors
from tracediff._record.settings import Settings


def arm(block_settings: Settings | None) -> bool:
    """For a `record()` block, or else for `tracediff run`. Returns whether this call armed it."""
    try:
        if "t" in getattr(sys, "abiflags", ""):
            raise ImportError("free-threaded Python is not supported")
        # This comes first, since it refuses a torch that is too old for the rest.
        importlib.import_module("tracediff._record.torch_versions")
        from tracediff._record import lifecycle, probes

        if lifecycle.is_armed():
            return False
        settings = block_settings or Settings.from_environment()
        lifecycle.arm(settings, probes.PROBES, probes.install(settings.numbers), at_once=block_settings is not None)
    except BaseException as error:
        # Importing runs other packages' code, so a frame of theirs does not make the error the job's.
        if errors.is_interruption(error):
            raise
        errors.warn_not_recorded(error)
        return False
    return True
