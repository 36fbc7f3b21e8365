"""Records groups as they are made, before the call that makes them can block."""

import inspect
import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from tracediff._record import guard, lifecycle, privacy
from tracediff._record.session import Session

DEFAULT = "0"
Key = tuple[str, tuple[int, ...]]


@dataclass
class Group:
    id: int
    key: Key
    generation: int
    #: Where CPU tensors have a backend to themselves, their calls are in no order with the others.
    cpu_side: "Group | None" = None
    gpu_is_known: bool = False
    #: The backend's name for each type of device that has been used.
    backends: dict[str, str] = field(default_factory=dict)


@dataclass
class Groups:
    by_name: dict[str, Group] = field(default_factory=dict)
    made: Counter[Key] = field(default_factory=Counter)
    #: A retry is the same group, and peers that got in at once count it only once.
    unfinished: dict[Key, Group] = field(default_factory=dict)
    backends: set[str] = field(default_factory=set)


def install() -> None:
    c10d = dist.distributed_c10d
    init, helper = c10d.init_process_group, c10d._new_process_group_helper
    init_parameters, helper_parameters = inspect.signature(init), inspect.signature(helper)

    def arguments(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(signature.parameters, args, strict=False)) | kwargs

    guard.wrap(c10d, "init_process_group", lambda *call: _before_init(arguments(init_parameters, *call)), _after_init)
    guard.rebind(init, c10d.init_process_group, "init_process_group")
    guard.wrap(
        c10d,
        "_new_process_group_helper",
        lambda *call: guard.recording(_before_new_group, arguments(helper_parameters, *call)),
        _after_making,
    )
    if split := getattr(c10d, "split_group", None):
        guard.wrap(
            c10d, "split_group", lambda args, kwargs: guard.recording(_before_split, args, kwargs), _after_making
        )
        guard.rebind(split, c10d.split_group, "split_group")
    destroy = c10d.destroy_process_group
    guard.wrap(
        c10d, "destroy_process_group", lambda args, kwargs: guard.recording(_destroying, *args, *kwargs.values())
    )
    guard.rebind(destroy, c10d.destroy_process_group, "destroy_process_group")


def backends_in_use(session: Session) -> set[str]:
    state: Groups = session.state(Groups)
    return state.backends


def _place(arguments: dict[str, Any]) -> tuple[int, int] | None:
    query = parse_qs(urlparse(arguments.get("init_method") or "").query)
    announced = lifecycle.announced_place() or (-1, -1)
    rank, size = (
        arguments[name] if arguments.get(name, -1) not in (-1, None) else int(query.get(name, [fallback])[0])
        for name, fallback in zip(("rank", "world_size"), announced, strict=True)
    )
    return (rank, size) if isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size <= 1 << 20 else None


def _rendezvous(arguments: dict[str, Any]) -> str:
    """The same for all ranks of a job. Hosts may spell the master's address differently, so it is left out."""
    url = urlparse(arguments.get("init_method") or "env://")
    if arguments.get("store") is not None:
        return ""
    return privacy.digest(
        os.environ.get("MASTER_PORT", "") if url.scheme == "env" else url.netloc.rpartition(":")[2] + url.path
    )


def _switch_flight_recorder_on() -> None:
    """Before torch 2.11 it is off unless asked for, under a name that changed in 2.8."""
    names = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")
    if torch.__version__ < "2.11.0.dev0" and not any(name in os.environ for name in names):
        os.environ[names[torch.__version__ >= "2.8.0.dev0"]] = "2000"


def _before_init(arguments: dict[str, Any]) -> object:
    if dist.is_initialized():
        return None
    place = _place(arguments)
    session = lifecycle.for_joining(place)
    if session is None:
        return None
    _switch_flight_recorder_on()
    session.state(Groups).by_name.clear()
    session.describe(environment=privacy.allowed_environment())
    if place is None:
        return ()
    if not session.has_joined:
        session.join(place, _rendezvous(arguments))
    return _making(
        session, "init_process_group", (DEFAULT, tuple(range(place[1]))), "default_pg", arguments.get("backend")
    )


def _after_init(session: Session, key: Any, result: object, error: BaseException | None) -> None:
    if key:
        _after_making(session, key, result, error)
    elif error is None:
        # With MPI only the backend knows the rank.
        session.join((dist.get_rank(), dist.get_world_size()), "")
    session.has_joined |= error is None


def _before_new_group(session: Session, arguments: dict[str, Any]) -> Key | None:
    ranks = arguments["global_ranks_in_group"]
    if not ranks or not dist.is_initialized():
        return None
    key = (str(arguments["group_name"]), tuple(ranks))
    return _making(session, "new_group", key, arguments.get("group_desc"), arguments["backend"])


def _before_split(session: Session, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Key | None:
    """A split waits for every member of the parent. The groups that it gives are declared when first used."""
    parent = (args[0] if args else kwargs.get("parent_pg")) or dist.group.WORLD
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(parent)
    return _making(session, "new_group", (f"split of {parent.group_name}", tuple(ranks)), "", "") if ranks else None


def _making(session: Session, op: str, key: Key, description: str | None, backend: object) -> Key:
    state: Groups = session.state(Groups)
    if key not in state.unfinished:
        state.unfinished[key] = _declare(session, key, description or "", str(backend or ""), issued=0)
    session.journal.creating(state.unfinished[key].id, op)
    return key


def _after_making(session: Session, key: Key, result: object, error: BaseException | None) -> None:
    state: Groups = session.state(Groups)
    if error is None and (group := state.unfinished.pop(key, None)):
        state.by_name[key[0]] = group
        session.journal.created(group.id)


def _declare(session: Session, key: Key, description: str, backend: str, issued: int) -> Group:
    state: Groups = session.state(Groups)
    name, ranks = key
    state.made[key] += 1
    generation = state.made[key] - 1
    return Group(session.journal.group(name, description, backend, generation, list(ranks), issued), key, generation)


def for_device(session: Session, group: Group, device_type: str, issued: int) -> Group:
    """In a group such as `cpu:gloo,cuda:nccl`, each backend pairs its own calls."""
    if device_type != "cpu":
        return group
    if group.cpu_side is None:
        backends = dict(pair.partition(":")[::2] for pair in _backend_config(group.key[0]).split(","))
        group.cpu_side = group
        if "cpu" in backends and len(set(backends.values())) > 1:
            name, ranks = f"{group.key[0]}/cpu", group.key[1]
            side = session.journal.group(name, "", backends["cpu"], group.generation, list(ranks), issued)
            group.cpu_side = Group(side, (name, ranks), group.generation)
    return group.cpu_side


def _backend_config(name: str) -> str:
    known = dist.distributed_c10d._world
    return next(
        (config for made, config in list(known.pg_backend_config.items()) if known.pg_names.get(made) == name), ""
    )


def _destroying(session: Session, group: object = None) -> None:
    if group is None or group is dist.group.WORLD:
        session.journal.mark("destroy")


def lookup(session: Session, process_group: Any, issued: int) -> Group | None:
    """Declares a group that was made some other way, or before recording began."""
    state: Groups = session.state(Groups)
    name = process_group.group_name
    if (group := state.by_name.get(name)) is not None:
        return group
    known = dist.distributed_c10d._world
    for candidate, ranks in list(known.pg_group_ranks.items()):
        if known.pg_names.get(candidate) == name:
            key = (name, tuple(ranks))
            description, backend = getattr(candidate, "group_desc", ""), _backend_config(name)
            state.by_name[name] = state.unfinished.get(key) or _declare(session, key, description, backend, issued)
            return state.by_name[name]
    return None
