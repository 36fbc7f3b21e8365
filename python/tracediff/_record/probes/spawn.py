"""`torch.multiprocessing.spawn` catches a rank's exception, so the interpreter never reports it."""

import atexit
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tracediff._record import child_exits, guard, lifecycle, torch_versions, wrapping
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session


def _install(patches: Patches) -> None:
    wrapping.replace(patches, torch_versions.SPAWNED_MAIN, _reporting_errors)
    failed: list[int] = []
    wrapping.wrap(patches, torch_versions.SPAWN_ERROR, lambda args, kwargs: failed.extend(_pid(args, kwargs)))
    note_caught = partial(guard.shielded, _note_caught, failed)
    atexit.register(note_caught)
    patches.on_removal(lambda: atexit.unregister(note_caught))


def _pid(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """From the arguments of the exception by which `spawn` reports a rank's failure."""
    return [pid for pid in (*args[3:4], kwargs.get("pid"), kwargs.get("error_pid")) if type(pid) is int]


def _note_caught(failed: list[int]) -> None:
    """A test may well expect a rank to fail. pytest leaves a test's own failure in `last_value`."""
    if getattr(sys, "last_value", None) is None:
        for pid in failed:
            child_exits.note(pid, child_exits.CAUGHT)


def _reporting_errors(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_rank(function: Callable[..., Any], *rest: Any) -> Any:
        def reporting(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except BaseException as error:
                lifecycle.recording(Session.report_error, error)
                raise

        return original(reporting, *rest)

    # The parent pickles it by name, and the child finds its own under that name.
    run_rank.__module__, run_rank.__qualname__ = original.__module__, original.__qualname__
    return run_rank


PROBE = Probe(
    "spawn",
    install=_install,
    changes="Wraps the function that `torch.multiprocessing.spawn` runs in each process, and the constructor "
    "of the exception by which it reports a failure.",
    noticeable="A traceback has two more frames.",
)
