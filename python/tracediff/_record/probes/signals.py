"""Notes SIGINT and SIGTERM beneath Python, whose own handlers cannot run while a rank is blocked."""

import signal

from tracediff._record import wrapping
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session
from tracediff._record.torch_versions import Target
from tracediff._record.watchdog import STOPPING_SIGNALS


def _install(patches: Patches) -> None:
    # Setting a handler removes ours, even if it only puts the old one back.
    # `signal.signal` looks this up at each call, however the job has imported it.
    wrapping.wrap(patches, Target("_signal", "signal"), lambda args, _: args[0], _hook_again)


def _start(session: Session, patches: Patches) -> None:
    patches.on_removal(session.journal.unhook_signals)
    for number in STOPPING_SIGNALS:
        _hook_again(session, number, None, None)


def _hook_again(session: Session, number: int, result: object, error: BaseException | None) -> None:
    if error is None and number in STOPPING_SIGNALS:
        session.journal.hook_signal(number, callable(signal.getsignal(number)))


PROBE = Probe(
    "signals",
    install=_install,
    start=_start,
    changes="Sets a native handler for SIGINT and SIGTERM that calls yours, and wraps `signal.signal` to keep it "
    "in place.",
    noticeable="If the job has no handler for SIGTERM, it dies only once the evidence is written, after at most 3 s."
    " Meanwhile the rank waits before its next line of your code, if branches are being recorded.",
)
