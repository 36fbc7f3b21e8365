"""NCCL's RAS service, played by a thread in one of the job's ranks."""

import json
import os
import socket
import threading

import pytest

from tests.support.ranks import free_port
from tracediff import _ras

TEXT = """\
Warnings
========

#0-0 (27a079b828ff1a75) MISMATCH
  Communicator ranks have different AllReduce operation counts
  2 ranks have launched up to operation 9
  Rank 2 has launched up to operation 8 -- GPU 2 managed by process {pid} on node 127.0.0.1
"""


def as_json(pid):
    counts = {1: 9, 2: 9, pid: 8}
    ranks = [{"host": "127.0.0.1", "pid": own, "collective_counts": {"AllReduce": n}} for own, n in counts.items()]
    return json.dumps({"communicators": [{"ranks": ranks}]})


@pytest.fixture
def service(monkeypatch):
    port = free_port()
    monkeypatch.setattr(_ras, "_DEFAULT_PORT", port)

    def serve(server, pid, json_answer):
        while True:
            try:
                connection = server.accept()[0]
            except OSError:
                return
            with connection:
                answer = TEXT.format(pid=pid)
                if b"json" in connection.recv(100):
                    answer = f"OK\n{json_answer}" if json_answer else f"ERROR: Unknown command\n{answer}"
                connection.sendall(answer.encode())

    with socket.create_server(("127.0.0.1", port)) as server:
        yield lambda *arguments: threading.Thread(target=serve, args=(server, *arguments), daemon=True).start()
        server.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("json_answer", [as_json(os.getpid()), "", '{"cut": '], ids=["json", "text", "invalid-json"])
def test_the_rank_that_is_behind_is_found(service, json_answer):
    service(os.getpid(), json_answer)
    assert _ras.lagging(_ras.ask([os.getpid()])) == [os.getpid()]


def test_the_answer_of_another_job_is_dropped(service):
    service(7, as_json(7))
    assert _ras.ask([os.getpid()]) == ""


def test_a_port_that_is_not_the_jobs_is_not_asked(service):
    service(os.getppid(), as_json(os.getppid()))
    assert _ras.ask([os.getppid()]) == ""
