"""Records the calls of `tracediff.collective()`. Those of the same ranks pair with each other, as a group."""

import time
from typing import Any, NamedTuple

import torch

from tracediff._record import graphs, guard, lifecycle, objects, torch_versions
from tracediff._record.facts import identifier
from tracediff._record.session import Session

_BACKEND = "external"


class _GroupIds(dict[tuple[int, ...], int]):
    pass


class Begun(NamedTuple):
    session: Session
    group: int
    seq: int
    time: float


def begin(name: str, group: object, tensor: object) -> Begun | None:
    begun: Begun | None = guard.shielded(_begin, name, group, tensor)
    return begun


def _begin(name: str, group: object, tensor: Any) -> Begun | None:
    session = lifecycle.for_joining(lifecycle.announced_place())
    if session is None or session.place is None or session.place[0] not in (ranks := _members(session.place[1], group)):
        return None
    ids = session.state(_GroupIds)
    if ranks not in ids:
        title = _BACKEND if len(ranks) == session.place[1] else f"ext-{identifier(ranks):012x}"
        ids[ranks] = session.journal.group(title, "", _BACKEND, 0, list(ranks), 0)
    device, inputs = "cpu", []
    if objects.is_a(tensor, torch.Tensor):
        with torch_versions.without_torch_function():
            device = torch_versions.device_of(tensor).type
            inputs = [(str(torch_versions.dtype_of(tensor)), list(torch_versions.shape_of(tensor)))]
    seq = session.journal.call(ids[ranks], name, (_BACKEND, device), inputs, graphs.current_capture())
    if seq is None:
        return None
    session.watchdog.external_calls += 1
    return Begun(session, ids[ranks], seq, time.monotonic())


def _members(world_size: int, group: Any) -> tuple[int, ...]:
    if group is None:
        return tuple(range(world_size))
    if type(group) in (list, tuple, range, set, frozenset):
        return tuple(sorted(map(int, group)))
    registered = torch_versions.registered_group(getattr(group, "group_name", ""))
    return () if registered is None else tuple(sorted(registered.ranks))


def end(begun: Begun | None, *, has_returned: bool) -> None:
    if begun is not None:
        begun.session.watchdog.external_calls -= 1
        if has_returned:
            begun.session.journal.waited((begun.group, begun.seq), time.monotonic() - begun.time)
