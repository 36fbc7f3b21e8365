"""What Linux tells of a process. All of it reads as empty for one that is gone, or not ours to see."""

import contextlib
import os
import re
from pathlib import Path

import psutil


def _read(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def environment(process: psutil.Process) -> dict[str, str]:
    """As it was when the process started."""
    with contextlib.suppress(psutil.Error):
        return process.environ()
    return {}


def children(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def folder(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/cwd")
    return ""


def is_python(pid: int) -> bool:
    return "python" in _read(pid, "maps")


def has_torch(pid: int) -> bool:
    return "libtorch" in _read(pid, "maps")


def is_stopped(pid: int) -> bool:
    return "\nState:\tT" in _read(pid, "status")


def is_hidden(pid: int) -> bool:
    """It runs Python, and we may not read its memory."""
    return "python" in _read(pid, "comm") + _read(pid, "cmdline") and not _read(pid, "maps")


def _thread_names(pid: int) -> list[str]:
    return [_read(pid, f"task/{task.name}/comm") for task in Path(f"/proc/{pid}/task").glob("*")]


def uses_gpu(pid: int) -> bool:
    return any(device in _read(pid, "maps") for device in ("/dev/nvidia", "/dev/kfd"))


def count_groups(pid: int) -> int | None:
    """A gloo group has a thread for its sockets, and an NCCL group one for its watchdog, unnamed in nccl2."""
    names = _thread_names(pid)
    gloo, nccl = (sum(name.startswith(prefix) for name in names) for prefix in ("gloo_tcp_loop", "pt_nccl_watchdg"))
    return None if uses_gpu(pid) and not nccl else gloo + nccl or None


def is_in_a_group(pid: int) -> bool:
    return any(name.startswith(("gloo_tcp_loop", "pt_nccl_watchdg")) for name in _thread_names(pid))


def count_waits(pid: int) -> int:
    """How often its main thread has gone to sleep."""
    found = re.search(r"^voluntary_ctxt_switches:\s*(\d+)", _read(pid, "status"), re.MULTILINE)
    return int(found[1]) if found else 0


def cpu_seconds(process: psutil.Process, helpers: list[psutil.Process]) -> float:
    total = 0.0
    for each in (process, *helpers):
        with contextlib.suppress(psutil.Error):
            total += sum(each.cpu_times()[:4])
    return total
