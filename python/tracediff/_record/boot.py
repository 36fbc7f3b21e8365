"""The first thing to run in each Python process that `tracediff run` starts. It waits for torch to be imported."""

from __future__ import annotations

import os
import sys

from tracediff._record.imports import when_imported

LAUNCHER_PROGRAMS = {"torchrun", "accelerate", "accelerate-launch", "deepspeed", "ds"}
LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands", "deepspeed.launcher")


def arm() -> None:
    if not _is_launcher():
        when_imported("torch", lambda _: _start())


def require_recent_torch() -> None:
    import torch

    if torch.__version__ < "2.4.0.dev0":
        raise RuntimeError(f"recording needs torch 2.4 or later, and this is {torch.__version__}")


def _is_launcher() -> bool:
    words = [word for word in sys.orig_argv[1:] if not word.startswith("-")]
    return bool(words) and (os.path.basename(words[0]) in LAUNCHER_PROGRAMS or words[0].startswith(LAUNCHER_MODULES))


def _start() -> None:
    try:
        require_recent_torch()
        from tracediff._record import lifecycle
        from tracediff._record.settings import Settings

        lifecycle.arm(Settings.from_environment())
    except Exception as error:
        warn_not_recorded(error)


def warn_not_recorded(error: Exception) -> None:
    # One write, so that the ranks' warnings do not interleave.
    sys.stderr.write(f"tracediff: warning: process {os.getpid()} is not recorded, and the job goes on: {error}\n")
