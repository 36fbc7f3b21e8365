"""The first thing to run in each Python process that `tracediff run` starts. It waits for torch to be imported."""

from __future__ import annotations

import importlib
import os
import sys

from tracediff._record import errors
from tracediff._record.patches import Patches, Probe

LAUNCHER_PROGRAMS = {"torchrun", "accelerate", "accelerate-launch", "deepspeed", "ds"}
LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands", "deepspeed.launcher")


def wait_for_torch(patches: Patches) -> None:
    if _is_launcher():
        with errors.ignoring(Exception):
            importlib.import_module("tracediff._record.child_exits").watch(patches)
    else:
        patches.when_imported("torch", lambda _: importlib.import_module("tracediff._record.boot").arm(None))


def _is_launcher() -> bool:
    words = [word for word in sys.orig_argv[1:] if not word.startswith("-")]
    return bool(words) and (os.path.basename(words[0]) in LAUNCHER_PROGRAMS or words[0].startswith(LAUNCHER_MODULES))


PROBE = Probe(
    "start-up",
    install=wait_for_torch,
    changes="Puts a `sitecustomize` module on `PYTHONPATH`, and a finder on `sys.meta_path` for each module that it "
    "waits for. Your own `sitecustomize` still runs.",
    noticeable="The environment has `TRACEDIFF_SETTINGS`, `TRACEDIFF_PARENT` and a longer `PYTHONPATH`.",
    versions="Under `tracediff run`",
)
