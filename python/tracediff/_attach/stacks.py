"""Reads a process's stacks with py-spy, which pauses it for that moment and injects nothing."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from typing import Any

from tracediff._attach import procfs
from tracediff._core import TracediffError, is_users_file
from tracediff._record import privacy

#: A thread in the form that a snapshot has.
Thread = dict[str, Any]

_PATIENCE_SECONDS = 20
_SALT = os.urandom(8).hex()
_PLAIN = re.compile(r"None|True|False|-?\d{1,15}")
_GPU_FUNCTION = re.compile(r"(cu|cuda|hip|nccl)[A-Z]")
_LIBRARY_ROOT = re.compile(r".*/(?:site-packages|dist-packages|lib/python[\d.]+t?)/")
NO_RIGHT = (
    "no right to read process {pid}: run this as root, or as the job's user after `sysctl kernel.yama.ptrace_scope=0`;"
    " a container needs `--cap-add SYS_PTRACE`, which in Kubernetes is `securityContext.capabilities.add`"
)


class Unreadable(Exception):
    """The process has ended, or its stacks changed while they were read."""


def _py_spy() -> str:
    beside_us = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if (program := shutil.which("py-spy", path=beside_us)) is None:
        raise TracediffError("attach needs py-spy on the PATH: pip install py-spy")
    return program


def read(pid: int) -> list[Thread]:
    """The main thread comes first."""
    options = ["--locals", "--full-filenames"] + ["--nonblocking"] * procfs.is_stopped(pid)
    return [_thread(thread) for thread in _dump(pid, options)]


def is_in_gpu_runtime(pid: int) -> bool:
    """Whether its main thread is inside a function of CUDA, HIP or NCCL."""
    try:
        threads = [] if procfs.is_stopped(pid) else _dump(pid, ["--native"])
    except Unreadable:
        return False
    return any(_GPU_FUNCTION.match(frame["name"]) for thread in threads[:1] for frame in thread["frames"])


def _dump(pid: int, options: list[str]) -> list[dict[str, Any]]:
    try:
        done = subprocess.run(
            [_py_spy(), "dump", "--json", *options, "--pid", str(pid)],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise Unreadable(f"py-spy gave no answer in {_PATIENCE_SECONDS} s") from error
    if done.returncode != 0:
        if re.search("Permission Denied|not permitted", done.stderr, re.IGNORECASE):
            raise TracediffError(NO_RIGHT.format(pid=pid))
        raise Unreadable(done.stderr.strip().partition("\n")[0])
    return sorted(json.loads(done.stdout), key=lambda thread: thread["os_thread_id"] != pid)


def _thread(thread: dict[str, Any]) -> Thread:
    frames = thread["frames"]
    variables = repr([frame["locals"] for frame in frames])
    # The salt keeps a digest from confirming a guess at what the variables held.
    return {"running": thread["active"], "digest": privacy.digest(_SALT + variables), "frames": [*map(_frame, frames)]}


def _frame(frame: dict[str, Any]) -> dict[str, Any]:
    is_users, function = is_users_file(frame["filename"]), frame["name"].rpartition(".")[2]
    # torch's launcher gives a rank its number in this function.
    is_kept = is_users or function == "_wrap"
    plain = [variable for variable in frame["locals"] or [] if is_kept and _PLAIN.fullmatch(variable["repr"] or "")]
    return {
        "file": frame["filename"] if is_users else _LIBRARY_ROOT.sub("", frame["filename"]),
        "line": max(frame["line"], 0),
        "function": function,
        "user": is_users,
        "values": {
            variable["name"]: json.loads(variable["repr"].lower().replace("none", "null"))
            for variable in plain
            if not privacy.may_be_secret(variable["name"], variable["repr"])
        },
    }
