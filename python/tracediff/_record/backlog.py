"""Lets a journal's latest records wait in shared memory, where `tracediff run` finds them if the rank is killed."""

import os
import socket

from tracediff._core import BACKLOG_BYTES, Journal, new_memory_file
from tracediff._record import errors
from tracediff._record.patches import Patches


def share(journal: Journal, path: str, keeper: str, patches: Patches) -> None:
    """With no keeper on this host, or no memory to spare, each record is written at once."""
    if not keeper:
        return
    with errors.ignoring(OSError), open(new_memory_file(), "r+b") as memory, open(path, "r+b") as file:
        os.posix_fallocate(memory.fileno(), 0, BACKLOG_BYTES)
        connection = socket.socket(socket.AF_UNIX)
        # The keeper takes the end of the connection for the end of the rank.
        patches.on_removal(connection.close)
        patches.on_removal(journal.unshare_backlog)
        connection.settimeout(1)
        connection.connect(f"\0{keeper}")
        socket.send_fds(connection, [b"keep"], [file.fileno(), memory.fileno()])
        journal.share_backlog(memory.fileno())
