"""Starts the threads that save the evidence while the rank is blocked."""

from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session


def _start(session: Session, patches: Patches) -> None:
    patches.on_removal(session.watchdog.stop)
    session.watchdog.start()


PROBE = Probe(
    "watchdog",
    start=_start,
    changes="Starts one Python thread and one native thread. If the rank has been quiet for a tenth of "
    "`--stall-after`, it watches for the next call of a model, with `sys.monitoring` or else a profile function.",
    noticeable="`threading.enumerate()` has one more thread. Before Python 3.12 the profile function slows Python code "
    "until that call, and is not set if you have one.",
)
