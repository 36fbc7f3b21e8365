"""Starts ranks as torchrun does, but imports torch once and forks them. Its arguments are a count and a script."""

import importlib
import os
import signal
import sys
import types

for name in ["torch._dynamo", *os.environ.get("PRELOAD", "").split()]:
    importlib.import_module(name)


def start(world):
    """Returns in each rank, and exits in the launcher."""
    running, failed = set(), False
    for rank in map(str, range(world)):
        if (pid := os.fork()) == 0:
            os.setsid()
            os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
            return
        running.add(pid)

    def stop(number=signal.SIGTERM, frame=None):
        for pid in running:
            os.kill(pid, number)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    while running:
        pid, status = os.waitpid(-1, 0)
        running.discard(pid)
        if status and not failed:
            failed = True
            stop()
    os._exit(failed)


start(int(sys.argv[1]))
sys.argv = sys.argv[2:]
if "TRACEDIFF_SETTINGS" in os.environ:
    importlib.import_module("tracediff._record.boot").arm(None)
launcher, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
sys.modules["__main__"].__file__ = os.path.abspath(sys.argv[0])
with open(sys.argv[0], "rb") as script:
    exec(compile(script.read(), os.path.abspath(sys.argv[0]), "exec"), vars(sys.modules["__main__"]))
