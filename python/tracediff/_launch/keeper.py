"""A process that completes the journal of a killed or stopped rank, from the memory that the rank shares with it.

It is in a session of its own and is no child of `tracediff run`, so it outlives a signal to either. It ends once the
ranks and `tracediff run` all have. The memory has no name, so nothing is left behind.
"""

import contextlib
import os
import resource
import selectors
import signal
import socket
import struct
import sys

from tracediff._core import BACKLOG_BYTES, write_backlog

_PATIENCE_SECONDS = 5.0
_LOOK_SECONDS = 0.5


class Keeper:
    def __init__(self) -> None:
        """Forks, and so comes before any thread. `name` is empty if there is no keeper."""
        self.name = ""
        self._ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
            if sys.platform == "linux":
                name = f"tracediff-{os.urandom(16).hex()}"
                listener.bind(f"\0{name}")
                listener.listen(socket.SOMAXCONN)
                if (child := os.fork()) == 0:
                    try:
                        os.setsid()
                        if os.fork() == 0:
                            _serve(listener, theirs)
                    finally:
                        os._exit(0)
                os.waitpid(child, 0)
                self.name = name

    def wait_for_ended_ranks(self) -> None:
        with contextlib.suppress(OSError):
            self._ours.settimeout(_PATIENCE_SECONDS)
            self._ours.send(b"?")
            self._ours.recv(1)


def _serve(listener: socket.socket, supervisor: socket.socket) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A pipe that it held open would keep its reader waiting.
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {listener.fileno(), supervisor.fileno()}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    selector = selectors.DefaultSelector()
    for each in (listener, supervisor):
        selector.register(each, selectors.EVENT_READ, [])
    is_asked = False
    while len(selector.get_map()) > 1:
        ready = selector.select(0 if is_asked else _LOOK_SECONDS)
        for key in selector.get_map().values():
            if key.data and not ready and _is_stopped(key.fileobj):
                _write(key.data)
        if is_asked and not ready:
            is_asked = False
            with contextlib.suppress(OSError):
                supervisor.send(b"!")
        for key, _ in ready:
            connection, files = key.fileobj, key.data
            assert isinstance(connection, socket.socket)
            if connection is listener:
                selector.register(listener.accept()[0], selectors.EVENT_READ, [])
            elif _receive(connection, files):
                is_asked |= connection is supervisor
            else:
                selector.unregister(connection)
                connection.close()
                _write(files)
                for file in files:
                    os.close(file)


def _receive(connection: socket.socket, files: list[int]) -> bool:
    with contextlib.suppress(OSError):
        message, received, *_ = socket.recv_fds(connection, 16, 2)
        files += received
        return bool(message)
    return False


def _is_stopped(connection: object) -> bool:
    """A signal or a debugger has stopped the rank, so none of its threads can write."""
    assert isinstance(connection, socket.socket)
    with contextlib.suppress(OSError):
        pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        with open(f"/proc/{pid}/stat", "rb") as status:
            return status.read().rpartition(b") ")[2][:1] in (b"T", b"t")
    return False


def _write(files: list[int]) -> None:
    with contextlib.suppress(OSError, ValueError):
        journal, memory = files
        write_backlog(journal, os.pread(memory, BACKLOG_BYTES, 0))
