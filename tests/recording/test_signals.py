"""Every signal reaches the job exactly once, however it was sent."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.cli import on_terminal, read_until

NAMES = ["INT", "TERM", "HUP", "QUIT", "ALRM", "XCPU", "USR1", "USR2", "RTMIN"]
NUMBERS = [int(getattr(signal, f"SIG{name}")) for name in NAMES if hasattr(signal, f"SIG{name}")]
JOB = f"""
import signal, time
got = []
for number in {NUMBERS}:
    signal.signal(number, lambda number, _: got.append(number))
print("ready", flush=True)
while len(got) < {len(NUMBERS)}:
    time.sleep(0.05)
time.sleep(1)
print("got", sorted(got), "in all", flush=True)
"""
ONCE_EACH = f"got {sorted(NUMBERS)} in all"


def to_every_process(pid, number):
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        process.send_signal(number)


@pytest.mark.parametrize("send", [os.kill, os.killpg, to_every_process])
def test_a_signal_arrives_once(run, send):
    job = run(JOB, [sys.executable, "job.py"])
    job.wait_for("ready")
    for number in NUMBERS:
        send(job.process.pid, number)
    assert (job.wait(), ONCE_EACH in job.output()) == (0, True), job.output()


@pytest.mark.job
def test_it_does_on_a_terminal_too(tmp_path):
    process, terminal = on_terminal("run", "-o", tmp_path, "--", sys.executable, "-c", JOB)
    with process:
        read_until(terminal, b"ready")
        for number in NUMBERS:
            process.send_signal(number)
        assert ONCE_EACH.encode() in read_until(terminal, b"in all")
