"""Opens a journal. Shared by the ranks and by `tracediff run`, so it does not import torch."""

import hashlib
import os
import socket
import sysconfig
import time

from tracediff._core import Journal
from tracediff._record.settings import Settings


def open_journal(settings: Settings, path: str, token: str, attempt: int = 0) -> Journal:
    size = int(settings.journal_megabytes * (1 << 20))
    journal = Journal(path, size, sysconfig.get_path("stdlib"), list(settings.user_packages), settings.source)
    identity = {"token": token, "launch": settings.launch, "run_id": settings.run_id, "attempt": attempt}
    identity |= {"host": socket.gethostname(), "pid": os.getpid()}
    # The journal's clock is already running, and profiler events are matched to steps by it.
    started_ns = time.time_ns() - round(journal.progress()[1] * 1e9)
    journal.note("process", identity=identity, started_ns=started_ns)
    return journal


def new_token() -> str:
    # Not from `random`, whose state belongs to the job.
    return os.urandom(6).hex()


def identifier(value: object) -> int:
    """Equal in every process for equal values that are made of Python's own types."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest(), "little")
