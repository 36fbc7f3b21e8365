"""Watches the ranks of this host for a while, and gathers what else they have left behind."""

import contextlib
import json
import os
import socket
import time
import tokenize
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tracediff import _ras
from tracediff._attach import procfs, ranks, stacks
from tracediff._core import TracediffError, redact_source
from tracediff._record import privacy, settings

FORMAT_VERSION = 1
_LOOKS = 6
_LARGEST_SOURCE_BYTES = 1 << 20
_DUMP_PREFIXES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")


class _Watch:
    def __init__(self, rank: ranks.Rank) -> None:
        self.rank, self._pid = rank, rank.process.pid
        self.looks: list[dict[str, list[stacks.Thread]]] = []
        self.problem = ""
        self._started, self._folder = rank.process.create_time(), procfs.folder(self._pid)
        self._helpers = self._find_helpers()
        self._cpu_seconds = procfs.cpu_seconds(rank.process, self._helpers)
        self._waits: int | None = None
        self._wakeups = 0
        self._waits_for_gpu = False
        self._cpu_seconds_used = 0.0

    def _find_helpers(self) -> list[Any]:
        own = self.rank.environment.get("LOCAL_RANK")
        children = procfs.children(self.rank.process)
        return [child for child in children if procfs.environment(child).get("LOCAL_RANK") == own]

    def look(self) -> None:
        if self._waits is not None:
            # The last look woke it once.
            self._wakeups += max(0, procfs.count_waits(self._pid) - self._waits - 1)
        try:
            threads = stacks.read(self._pid)
        except stacks.Unreadable as error:
            self.problem = str(error)
            return
        self._waits = procfs.count_waits(self._pid)
        is_loading = any("utils/data/" in frame["file"] for thread in threads[:1] for frame in thread["frames"])
        children: list[stacks.Thread] = []
        for helper in self._find_helpers() if is_loading else []:
            with contextlib.suppress(stacks.Unreadable):
                children += stacks.read(helper.pid)[:1]
        self.looks.append({"threads": threads, "children": children})

    def finish(self) -> None:
        self._cpu_seconds_used = procfs.cpu_seconds(self.rank.process, self._find_helpers()) - self._cpu_seconds
        main_threads = [look["threads"][:1] for look in self.looks]
        places = {(thread["digest"], repr(thread["frames"])) for threads in main_threads for thread in threads}
        # Any line can wait for the GPU, and only the native stack shows it. To read that pauses a rank for longer.
        if len(places) == 1 and procfs.uses_gpu(self._pid):
            self._waits_for_gpu = stacks.is_in_gpu_runtime(self._pid)

    def sources(self) -> dict[str, str]:
        """Also shortens the paths of the user's files, to those from the rank's own folder."""
        paths = {}
        for look in self.looks:
            for frame in (frame for kind in look.values() for thread in kind for frame in thread["frames"]):
                if frame["user"]:
                    path = os.path.join(self._folder, frame["file"])
                    frame["file"] = path.removeprefix(self._folder + os.sep)
                    paths[frame["file"]] = path
        return paths

    def result(self) -> dict[str, Any]:
        environment = self.rank.environment
        return {
            "pid": self._pid,
            "rank": self.rank.number,
            "naming": self.rank.naming,
            "world_size": self.rank.world_size,
            "rendezvous": privacy.digest(environment["MASTER_PORT"]) if "MASTER_PORT" in environment else "",
            "started_ns": int(1e9 * self._started),
            "cpu_seconds": self._cpu_seconds_used,
            "wakeups": self._wakeups,
            "stopped": procfs.is_stopped(self._pid),
            "uses_nccl": procfs.uses_gpu(self._pid),
            "waits_for_gpu": self._waits_for_gpu,
            "groups": procfs.count_groups(self._pid),
            # A rank that has ended meanwhile did not stand still.
            "looks": self.looks if procfs.is_python(self._pid) else self.looks[-1:],
        }


def take(found: list[ranks.Rank], seconds: float, with_source: bool) -> tuple[str, list[str]]:
    """The snapshot, as JSON."""
    watches = [_Watch(rank) for rank in found]
    began_ns, began = time.time_ns(), time.monotonic()
    with ThreadPoolExecutor(len(watches) + 1) as pool:
        ncclras = pool.submit(_ras.ask, [rank.process.pid for rank in found])
        for index in range(_LOOKS):
            time.sleep(max(0.0, began + seconds * index / (_LOOKS - 1) - time.monotonic()))
            list(pool.map(_Watch.look, watches))
        list(pool.map(_Watch.finish, watches))
    if not any(watch.looks for watch in watches):
        raise TracediffError(f"cannot read the stacks of process {found[0].process.pid}: {watches[0].problem}")
    paths = {name: path for watch in watches for name, path in watch.sources().items()}
    text = json.dumps(
        {
            "tracediff_snapshot": FORMAT_VERSION,
            "host": socket.gethostname(),
            "began_ns": began_ns,
            "seconds": seconds,
            "processes": [watch.result() for watch in watches],
            "gone_ranks": ranks.gone(found),
            "sources": {name: _source(path) for name, path in paths.items() if with_source},
            "ncclras": ncclras.result(),
            "addresses": _ras.own_addresses() if ncclras.result() else [],
        }
    )
    return text, list(paths.values()) if with_source else []


def _source(path: str) -> str:
    with contextlib.suppress(OSError, SyntaxError, UnicodeError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SOURCE_BYTES:
            with tokenize.open(path) as file:
                return redact_source(file.read())
    return ""


def other_evidence(found: list[ranks.Rank]) -> list[str]:
    """The job's recording, and the Flight Recorder dumps that its ranks have written."""
    paths = set()
    for rank in found:
        environment = rank.environment
        with contextlib.suppress(KeyError, ValueError, TypeError):
            paths.add(str(json.loads(environment[settings.VARIABLE])["folder"]))
        cache = Path(environment.get("XDG_CACHE_HOME") or Path(environment.get("HOME", "/"), ".cache"), "torch")
        prefixes = [environment[name] for name in _DUMP_PREFIXES if name in environment]
        for prefix in prefixes or [f"{cache}/comm_lib_trace_rank_", f"{cache}/nccl_trace_rank_"]:
            dump = os.path.join(procfs.folder(rank.process.pid), f"{prefix}{rank.number}")
            with contextlib.suppress(OSError):
                if os.path.getmtime(dump) > rank.process.create_time():
                    paths.add(dump)
    return sorted(filter(os.path.exists, paths))
