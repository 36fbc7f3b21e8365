"""The secret under which the ranks of one run hash the strings that their conditions test."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

#: A node that starts later than this has another secret, so its strings cannot be compared with the others'.
_SHARED_SECONDS = 120.0


@contextlib.contextmanager
def text_key(meeting_place: Path | None) -> Iterator[str]:
    """Nodes agree on it through a file that only their user can read, and that is soon removed."""
    key = os.urandom(16).hex()
    if meeting_place is None:
        yield key
        return
    shared, draft = meeting_place / ".key", meeting_place / f".key-{os.urandom(6).hex()}"

    def remove(path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink()

    with contextlib.suppress(OSError, ValueError):
        meeting_place.mkdir(parents=True, exist_ok=True)
        draft.touch(0o600)
        draft.write_text(key)
        with contextlib.suppress(FileExistsError):
            os.link(draft, shared)
        key = bytes.fromhex(shared.read_text())[:16].hex() or key
    remove(draft)
    timer = threading.Timer(_SHARED_SECONDS, remove, [shared])
    timer.start()
    try:
        yield key
    finally:
        timer.cancel()
        remove(shared)
