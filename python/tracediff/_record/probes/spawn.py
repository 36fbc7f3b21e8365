"""`torch.multiprocessing.spawn` catches a rank's exception, so the interpreter never reports it."""

from collections.abc import Callable
from typing import Any

from tracediff._record import lifecycle, torch_versions, wrapping
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session


def _install(patches: Patches) -> None:
    wrapping.replace(patches, torch_versions.SPAWNED_MAIN, _reporting_errors)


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
    changes="Wraps the function that `torch.multiprocessing.spawn` runs in each process.",
    noticeable="A traceback has two more frames.",
)
