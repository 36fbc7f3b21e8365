"""Asks NCCL's RAS service, which runs in every rank, how many collectives each has launched."""

import contextlib
import json
import socket
import time
from collections.abc import Collection

import psutil

from tracediff._core import ras_processes

_DEFAULT_PORT = 28028
#: The service itself waits 5 s for a rank that does not answer.
_PATIENCE_SECONDS = 8.0
_LARGEST_ANSWER_BYTES = 64 << 20
#: All jobs of a host share the port, and the kernel picks the process that answers.
_TRIES = 4

Address = tuple[str, int]


def own_addresses() -> list[str]:
    """As the service names this host."""
    every = [address for interface in psutil.net_if_addrs().values() for address in interface]
    return sorted(
        {each.address.partition("%")[0] for each in every if each.family in (socket.AF_INET, socket.AF_INET6)}
    )


def ask(pids: Collection[int]) -> str:
    """The answer for the job that has these processes on this host. It is empty if there is none."""
    address, deadline = _listening_address(pids), time.monotonic() + _PATIENCE_SECONDS
    if address is None:
        return ""
    with contextlib.suppress(OSError):
        for _ in range(_TRIES):
            answer = _status(address, deadline)
            # The text names no process of a job in which all are level, and then says nothing of use either.
            if not set(_named_here(answer)).isdisjoint(pids):
                return answer
    return ""


def lagging(answer: str) -> list[int]:
    """The pids on this host that are behind their peers."""
    return [pid for pid, lags in _named_here(answer).items() if lags]


def _named_here(answer: str) -> dict[int, bool]:
    here = own_addresses()
    return {pid: lags for (host, pid), lags in ras_processes(answer).items() if host in here}


def _listening_address(pids: Collection[int]) -> Address | None:
    """Only a port on which the job itself listens is asked."""
    for pid in pids:
        with contextlib.suppress(psutil.Error, ValueError):
            process = psutil.Process(pid)
            port = int(process.environ().get("NCCL_RAS_ADDR", "").rpartition(":")[2] or _DEFAULT_PORT)
            for connection in process.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
                    return connection.laddr.ip, port
    return None


def _status(address: Address, deadline: float) -> str:
    """JSON names every rank. NCCL has had it since 2.28.7, and some versions write it wrongly."""
    answer = _exchange(address, b"set format json\nverbose status\n", deadline).partition("\n")[2]
    with contextlib.suppress(ValueError):
        json.loads(answer)
        return answer
    return _exchange(address, b"verbose status\n", deadline) if answer.startswith("{") else answer


def _exchange(address: Address, commands: bytes, deadline: float) -> str:
    received = bytearray()
    with socket.create_connection(address, _PATIENCE_SECONDS) as connection:
        connection.sendall(commands)
        while len(received) < _LARGEST_ANSWER_BYTES:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            if not (chunk := connection.recv(1 << 16)):
                break
            received += chunk
    return received.decode(errors="replace")
