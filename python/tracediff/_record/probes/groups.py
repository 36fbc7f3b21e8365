"""Records groups as they are made, before the call that makes them can block."""

import inspect
import os
import threading
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from tracediff._record import devices, groups, lifecycle, privacy, torch_versions, wrapping
from tracediff._record.groups import DEFAULT, Groups, Key
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session

_FLIGHT_RECORDER_ENTRIES = 2000
_LARGEST_WORLD = 1 << 20
Arguments = dict[str, Any]


@dataclass
class _Making:
    """One call that makes a group."""

    #: The group itself, and the split of its parent if there is one.
    keys: list[Key] = field(default_factory=list)
    is_init: bool = False
    #: The device that it connects on at once, if any.
    device: Any = None


class _InThread(threading.local):
    making: _Making | None = None


_thread = _InThread()


def _install(patches: Patches) -> None:
    _switch_flight_recorder_on(patches)
    init, make = (_parameters(target) for target in (torch_versions.INIT_PROCESS_GROUP, torch_versions.MAKE_GROUP))
    wrapping.wrap_public(
        patches, torch_versions.INIT_PROCESS_GROUP, lambda *call: _before_init(_named(init, *call)), _after
    )
    wrapping.wrap(patches, torch_versions.MAKE_GROUP, lambda *call: _before_making(_named(make, *call)), _after)
    wrapping.wrap_public(
        patches, torch_versions.SPLIT_GROUP, lambda *call: lifecycle.with_session(_before_split, *call), _after
    )
    wrapping.wrap(patches, torch_versions.FIND_SPLIT_SOURCE, lambda *_: _thread.making, _after_finding_split_source)
    wrapping.wrap(patches, torch_versions.CHOOSE_NCCL2_DEVICE, lambda *_: _thread.making, _after_choosing_device)
    wrapping.wrap_public(
        patches, torch_versions.DESTROY_PROCESS_GROUP, lambda *call: lifecycle.with_session(_destroy, *call)
    )


def _parameters(target: torch_versions.Target) -> list[str]:
    return list(inspect.signature(getattr(dist.distributed_c10d, target.name)).parameters)


def _named(parameters: list[str], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return dict(zip(parameters, args, strict=False)) | kwargs


def _before_init(arguments: Arguments) -> _Making | None:
    if dist.is_initialized():
        return None
    place = _place(arguments)
    session = lifecycle.for_joining(place)
    if session is None:
        return None
    session.state(Groups).by_name.clear()
    session.journal.forget_calls()
    session.describe(environment=privacy.allowed_environment())
    making = _Making(is_init=True)
    if place is not None:
        if not session.has_joined:
            session.join(place, _rendezvous(arguments))
        key = Key(DEFAULT, tuple(range(place[1])))
        _begin(session, making, "init_process_group", key, "default_pg", arguments.get("backend"))
    _thread.making = making
    return making


def _place(arguments: Arguments) -> tuple[int, int] | None:
    query = parse_qs(urlparse(arguments.get("init_method") or "").query)
    announced = lifecycle.announced_place() or (-1, -1)
    rank, size = (
        arguments[name] if arguments.get(name, -1) not in (-1, None) else int(query.get(name, [fallback])[0])
        for name, fallback in zip(("rank", "world_size"), announced, strict=True)
    )
    return (rank, size) if type(rank) is int and type(size) is int and 0 <= rank < size <= _LARGEST_WORLD else None


def _rendezvous(arguments: Arguments) -> str:
    """The same for all ranks of a job. Hosts may spell the master's address differently, so it is left out."""
    url = urlparse(arguments.get("init_method") or "env://")
    if arguments.get("store") is not None:
        return ""
    return privacy.digest(
        os.environ.get("MASTER_PORT", "") if url.scheme == "env" else url.netloc.rpartition(":")[2] + url.path
    )


def _switch_flight_recorder_on(patches: Patches) -> None:
    names = torch_versions.FLIGHT_RECORDER_SIZE_VARIABLES
    if not torch_versions.FLIGHT_RECORDER_IS_ON_BY_DEFAULT and not any(name in os.environ for name in names):
        patches.set_default_variable(names[0], str(_FLIGHT_RECORDER_ENTRIES))


def _before_making(arguments: Arguments) -> _Making | None:
    """Every group passes here, the default one too."""
    ranks, making = arguments["global_ranks_in_group"], None
    if not ranks and _thread.making is None:
        # The job calls `init_process_group` through a reference that it took before the hooks were installed.
        place = {"rank": arguments["group_rank"], "world_size": arguments["group_size"]}
        making = _before_init(arguments | place)
    session = lifecycle.active()
    if session is None:
        return None
    if ranks and dist.is_initialized():
        making, key = _Making(), Key(str(arguments["group_name"]), tuple(ranks))
        _begin(session, making, "new_group", key, arguments.get("group_desc"), arguments["backend"])
        _thread.making = making
    if _thread.making is not None:
        _after_choosing_device(session, _thread.making, arguments.get("device_id"), None)
    return making


def _after_choosing_device(session: Session, making: _Making, device: Any, error: BaseException | None) -> None:
    """Connecting is where NCCL refuses two ranks on one GPU, so the GPU must be on record by then."""
    if type(device) is torch.device and making.is_init:
        making.device = device
        devices.describe_gpu(session, device)


def _after_finding_split_source(session: Session, making: _Making, source: Any, error: BaseException | None) -> None:
    if source is not None:
        _begin_split(session, making, dist.group.WORLD)


def _before_split(session: Session, args: tuple[Any, ...], kwargs: Arguments) -> _Making:
    """The groups that `split_group` gives are declared when first used."""
    parent, making = args[0] if args else kwargs.get("parent_pg"), _Making()
    _begin_split(session, making, dist.group.WORLD if parent is None else parent)
    return making


def _begin_split(session: Session, making: _Making, parent: Any) -> None:
    """A split waits for every member of the parent, also for those that are not in the new group."""
    if (registered := torch_versions.registered_group(getattr(parent, "group_name", ""))) is not None:
        _begin(session, making, "split_group", Key(f"split of {parent.group_name}", registered.ranks), "", "")


def _begin(session: Session, making: _Making, op: str, key: Key, description: str | None, backend: object) -> None:
    unfinished = session.state(Groups).unfinished
    if key not in unfinished:
        unfinished[key] = groups.declare(session, key, description or "", str(backend or ""))
    making.keys.append(key)
    session.journal.creating(unfinished[key].id, op)


def _after(session: Session, making: _Making, result: object, error: BaseException | None) -> None:
    _thread.making = None
    if making.device is not None:
        # Connecting may have been what woke the driver.
        devices.describe_gpu(session, making.device)
    if error is not None:
        return
    state = session.state(Groups)
    for key in making.keys:
        if (group := state.unfinished.pop(key, None)) is not None:
            state.by_name[key.name] = group
            session.journal.forget_calls()
            session.journal.created(group.id)
    if making.is_init and not making.keys and dist.is_initialized():
        # With MPI only the backend knows the rank.
        session.join((dist.get_rank(), dist.get_world_size()), "")
    session.has_joined |= making.is_init


def _destroy(session: Session, args: tuple[Any, ...], kwargs: Arguments) -> None:
    group = args[0] if args else kwargs.get("group")
    session.timeouts.check()
    if group is None or group is dist.group.WORLD:
        session.journal.mark("destroy", 0, None)


PROBE = Probe(
    "groups",
    install=_install,
    changes="Wraps `init_process_group`, `split_group`, `destroy_process_group` and three private functions that "
    "make a group.",
    noticeable="A traceback through it has one more frame. Before torch 2.11 the Flight Recorder's buffer size is "
    "set, unless you have set it.",
    is_essential=True,
)
