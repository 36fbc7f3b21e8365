"""The process groups that a session knows, each with its id in the journal."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracediff._core import HookCount
from tracediff._record import devices, native_kernel, torch_versions
from tracediff._record.numbers.fetching import unseen
from tracediff._record.session import Session

DEFAULT = "0"


class Key(NamedTuple):
    name: str
    ranks: tuple[int, ...]


@dataclass
class Route:
    """Where a group's calls on one type of device go."""

    #: In the journal.
    group_id: int
    group_size: int
    backend: str
    device: str
    #: Set where the Flight Recorder's hook numbers the calls.
    hook_count: HookCount | None
    #: Otherwise these steps lead from the process group to the backend's own count.
    backend_count: list[Callable[[Any], Any]]
    #: The addresses of the backend's function that gives that count, and of the backend.
    native_count: tuple[int, int] | None = None
    #: That of the C++ object.
    group_address: int = 0
    #: The addresses hold while this lives.
    reference: "weakref.ref[Any] | None" = None


@dataclass
class Group:
    id: int
    key: Key
    generation: int
    #: Some of its calls may have been made before recording began.
    predates_recording: bool = False
    routes: dict[str, Route] = field(default_factory=dict)
    #: The collectives that the Flight Recorder's hook has counted, over all the group's backends.
    hook_count: HookCount = field(default_factory=lambda: HookCount(0))
    gpu_is_known: bool = False


class Groups:
    def __init__(self) -> None:
        self.by_name: dict[str, Group] = {}
        self.made: Counter[Key] = Counter()
        #: A retry is the same group, and peers that got in at once count it only once.
        self.unfinished: dict[Key, Group] = {}


def declare(session: Session, key: Key, description: str, backend: str, issued: int = 0) -> Group:
    made = session.state(Groups).made
    generation = made[key]
    made[key] += 1
    group_id = session.journal.group(key.name, description, backend, generation, list(key.ranks), issued)
    return Group(group_id, key, generation)


def lookup(session: Session, process_group: Any, device: Any) -> Group | None:
    """Declares a group that was made some other way, or before recording began."""
    state, name = session.state(Groups), process_group.group_name
    if (group := state.by_name.get(name)) is not None:
        return group
    if (registered := torch_versions.registered_group(name)) is None:
        return None
    key = Key(name, registered.ranks)
    if (group := state.unfinished.get(key)) is None:
        issued = torch_versions.backend_call_count(process_group, device) or 0
        group = declare(session, key, registered.description, registered.backends, issued)
        group.predates_recording = True
    state.by_name[name] = group
    return group


def route(session: Session, group: Group, process_group: Any, device: Any) -> Route:
    known = group.routes.get(device.type)
    if known is None or known.reference is None or known.reference() is not process_group:
        known = group.routes[device.type] = _new_route(session, group, process_group, device)
    return known


def _new_route(session: Session, group: Group, process_group: Any, device: Any) -> Route:
    backend = torch_versions.backend_name(process_group, device)
    session.completions.backends.add(backend)
    route = _numbered_route(session, group, process_group, device, backend)
    route.reference = weakref.ref(process_group, session.journal.forget_calls)
    if native_kernel.is_in_use and torch_versions.group_named(group.key.name) is process_group:
        route.group_address = torch_versions.address_of(process_group)
        route.native_count = torch_versions.native_backend_count(process_group, device) if route.backend_count else None
    session.timeouts.watch(group.key.name, device, route.group_id)
    return route


def _numbered_route(session: Session, group: Group, process_group: Any, device: Any, backend: str) -> Route:
    registered = torch_versions.registered_group(group.key.name)
    counts = torch_versions.backend_call_count(process_group, device) is not None
    steps = torch_versions.backend_count_steps(device) if counts else []
    if registered is None:
        return Route(group.id, len(group.key.ranks), backend, device.type, None, steps)
    backends = dict(pair.partition(":")[::2] for pair in registered.backends.split(","))
    if registered.has_flight_hook and group.predates_recording and not group.routes:
        names = {torch_versions.backend_name(process_group, kind) for kind in backends}
        group.hook_count = HookCount(torch_versions.flight_hook_count(group.key.name, sorted(names)))
    group_id = group.id
    # In a group such as `cpu:gloo,cuda:nccl`, each backend pairs its own calls.
    if device.type == "cpu" and "cpu" in backends and len(set(backends.values())) > 1:
        issued = torch_versions.backend_call_count(process_group, device) or 0
        name, ranks = f"{group.key.name}/cpu", list(group.key.ranks)
        group_id = session.journal.group(name, "", backends["cpu"], group.generation, ranks, issued)
    is_hooked = registered.has_flight_hook and not torch_versions.is_skipped_by_flight_hook(
        backends.get(device.type, backend)
    )
    return Route(group_id, len(group.key.ranks), backend, device.type, group.hook_count if is_hooked else None, steps)


def note_device(session: Session, group: Group, device: Any) -> None:
    if not group.gpu_is_known and device.type != "cpu":
        group.gpu_is_known = True
        devices.describe_gpu(session, device)
        with unseen():
            session.fetches.prepare()
