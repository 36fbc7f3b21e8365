"""The first thing to run in each Python process that `tracediff run` starts. It waits for torch to be imported."""

from __future__ import annotations

import importlib
import os
import sys

from tracediff._record import errors
from tracediff._record.imports import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tracediff._record.settings import Settings

LAUNCHER_PROGRAMS = {"torchrun", "accelerate", "accelerate-launch", "deepspeed", "ds"}
LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands", "deepspeed.launcher")


def wait_for_torch() -> None:
    if _is_launcher():
        with errors.ignoring(Exception):
            importlib.import_module("tracediff._record.child_exits").watch()
    else:
        when_imported("torch", lambda _: arm(None))


def arm(block_settings: Settings | None) -> bool:
    """Hooks into torch, for a `record()` block or else for `tracediff run`. Returns whether this call armed it."""
    try:
        if "t" in getattr(sys, "abiflags", ""):
            raise ImportError("free-threaded Python is not supported")
        # This comes first, since it refuses a torch that is too old for the rest.
        importlib.import_module("tracediff._record.torch_versions")
        from tracediff._record import hooks, lifecycle, settings

        if lifecycle.is_armed():
            return False
        hooks.install()
        lifecycle.arm(block_settings or settings.Settings.from_environment(), at_once=block_settings is not None)
    except BaseException as error:
        # Importing runs other packages' code, so a frame of theirs does not make the error the job's.
        if errors.is_interruption(error):
            raise
        errors.warn_not_recorded(error)
        return False
    return True


def _is_launcher() -> bool:
    words = [word for word in sys.orig_argv[1:] if not word.startswith("-")]
    return bool(words) and (os.path.basename(words[0]) in LAUNCHER_PROGRAMS or words[0].startswith(LAUNCHER_MODULES))
