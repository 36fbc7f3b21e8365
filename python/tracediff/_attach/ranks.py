"""Finds the ranks among a job's processes, and tells them from its launchers and their own helpers."""

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from tracediff._attach import procfs, stacks
from tracediff._core import TracediffError

#: torchrun's name first, and then those of MPI and Slurm.
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_WORLD_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")


@dataclass
class Rank:
    process: psutil.Process
    environment: dict[str, str]
    number: int | None
    world_size: int | None
    #: What its number counts: `global`, `local` or `pid`.
    naming: str = "global"


def _number(environment: dict[str, str], *names: str) -> int | None:
    return next((int(environment[name]) for name in names if environment.get(name, "").isdecimal()), None)


def find(pids: Sequence[int]) -> list[Rank]:
    """In order of rank. With no pids, they are those of the caller's own processes."""
    processes = {process.pid: process for process in _processes(pids) if process.pid != os.getpid()}
    if hidden := next((pid for pid in processes if pids and procfs.is_hidden(pid)), None):
        raise TracediffError(stacks.NO_RIGHT.format(pid=hidden))
    candidates = {pid: process for pid, process in processes.items() if _may_be_a_rank(process)}
    ranks: dict[int, Rank] = {}
    for process in sorted(candidates.values(), key=lambda process: len(_ancestors(process))):
        parent = next((ranks[pid] for pid in _ancestors(process) if pid in ranks), None)
        children = [child for child in procfs.children(process) if child.pid in candidates]
        if rank := _as_rank(process, parent, children):
            ranks[process.pid] = rank
    if not ranks:
        where = f"at or below pid {', '.join(map(str, pids))}" if pids else "among your processes on this host"
        raise TracediffError(f"found no rank of a torch job {where}")
    return _numbered(list(ranks.values()))


def _processes(pids: Sequence[int]) -> list[psutil.Process]:
    if not pids:
        return [each for each in psutil.process_iter(["uids"]) if each.info["uids"].real == os.getuid()]
    try:
        roots = [psutil.Process(pid) for pid in pids]
    except psutil.NoSuchProcess as error:
        raise TracediffError(f"there is no process {error.pid}") from error
    return [process for root in roots for process in (root, *procfs.children(root))]


def _ancestors(process: psutil.Process) -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [parent.pid for parent in process.parents()]
    return []


def _may_be_a_rank(process: psutil.Process) -> bool:
    """One that a launcher started may not have imported torch yet."""
    is_launched = "LOCAL_RANK" in procfs.environment(process)
    return procfs.has_torch(process.pid) or (is_launched and procfs.is_python(process.pid))


def _as_rank(process: psutil.Process, parent: Rank | None, children: list[psutil.Process]) -> Rank | None:
    environment = procfs.environment(process)
    local_rank = _number(environment, "LOCAL_RANK")
    if parent is not None and local_rank == _number(parent.environment, "LOCAL_RANK"):
        return None
    if children and not procfs.has_torch(process.pid):
        return None
    started = [each for each in map(procfs.environment, children) if _number(each, "LOCAL_RANK") != local_rank]
    if started:
        return _as_first_of_its_node(process, environment, started)
    if local_rank is not None:
        return _by_environment(process, environment, local_rank)
    return _by_stack(process, environment, children)


def _by_environment(process: psutil.Process, environment: dict[str, str], local_rank: int) -> Rank:
    rank = Rank(process, environment, _number(environment, "RANK"), _number(environment, *_WORLD_SIZE))
    if rank.number is None:
        rank.number, rank.naming = local_rank, "local" if _number(environment, "NODE_RANK") else "global"
    return rank


def _as_first_of_its_node(
    process: psutil.Process, environment: dict[str, str], started: list[dict[str, str]]
) -> Rank | None:
    """Lightning's first rank starts the others itself. A launcher is in no group."""
    if not procfs.is_in_a_group(process.pid) and any(
        "TORCHELASTIC_RUN_ID" in each or _number(each, "LOCAL_RANK") == 0 for each in started
    ):
        return None
    rank = _by_environment(process, {key: value for key, value in started[0].items() if key != "RANK"}, 0)
    rank.environment = environment
    return rank


def _by_stack(process: psutil.Process, environment: dict[str, str], children: list[psutil.Process]) -> Rank | None:
    """For a process that set its own variables, which cannot be seen from outside."""
    try:
        frames = [frame for thread in stacks.read(process.pid)[:1] for frame in thread["frames"]]
    except stacks.Unreadable:
        return None
    if any(frame["function"] == "_worker_loop" or "distributed/launcher/" in frame["file"] for frame in frames):
        return None
    if spawned := next((frame for frame in frames if frame["function"] == "_wrap" and "i" in frame["values"]), None):
        return Rank(process, environment, spawned["values"]["i"], None, "local")
    if children and any(frame["function"] == "join" and "multiprocessing/" in frame["file"] for frame in frames):
        return None
    number = _number(environment, *_RANK)
    is_joining = any(frame["function"] == "init_process_group" for frame in frames)
    if number is None and not is_joining and not procfs.is_in_a_group(process.pid):
        return None
    return Rank(process, environment, number, _number(environment, *_WORLD_SIZE))


def _numbered(ranks: list[Rank]) -> list[Rank]:
    ranks.sort(key=lambda rank: rank.process.pid)
    if any(rank.number is None for rank in ranks):
        for index, rank in enumerate(ranks):
            rank.number, rank.world_size, rank.naming = index, None, "pid"
    ((number, count),) = Counter(rank.number for rank in ranks).most_common(1)
    if count > 1:
        twins = " and ".join(str(rank.process.pid) for rank in ranks if rank.number == number)
        raise TracediffError(f"there are several jobs, for pids {twins} are all rank {number}: name one job's launcher")
    return sorted(ranks, key=lambda rank: rank.number or 0)


def gone(ranks: list[Rank]) -> list[int]:
    """The ranks that the same launcher started, and that have ended since."""
    missing: set[int] = set()
    for launcher, rank in {parents[0]: rank for rank in ranks if (parents := _ancestors(rank.process))}.items():
        own, local, count = (_number(rank.environment, name) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        if own is None or local is None or count is None or "TORCHELASTIC_RUN_ID" not in rank.environment:
            continue
        with contextlib.suppress(psutil.Error):
            siblings = [procfs.environment(child) for child in psutil.Process(launcher).children()]
            living = {_number(each, "RANK") for each in siblings}
            # A wrapper script stands between each rank and the launcher.
            if "LOCAL_RANK" not in procfs.environment(psutil.Process(launcher)):
                missing |= set(range(own - local, own - local + count)) - living
    return sorted(missing - {rank.number for rank in ranks})
