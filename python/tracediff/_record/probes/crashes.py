"""Gets the stack of a rank that crashes, or that cannot run Python."""

from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session


def _start(session: Session, patches: Patches) -> None:
    patches.on_removal(session.stack_file.close)
    session.describe(stack_signal=session.stack_file.open())


PROBE = Probe(
    "crashes",
    start=_start,
    changes="Switches faulthandler on if it was off, and registers it for `SIGRTMIN+9`.",
    noticeable="A rank that cannot run Python at a stall is sent that signal, which can cut short a `sleep` in C code "
    "that holds the GIL.",
)
