"""Records the order of a DDP model's parameters and buffers. DDP pairs them across ranks by that order alone."""

from dataclasses import dataclass

from tracediff._record import models, origins, torch_versions
from tracediff._record.facts import identifier
from tracediff._record.session import Session

# The journal repeats these facts whenever it wraps, so they must stay small.
_MOST_MODELS, _MOST_NAMES = 4, 24


@dataclass
class _Layouts:
    described: int = 0


def note_buffer(session: Session, module: object, name: str) -> None:
    # Assigning to a buffer registers it again.
    if not torch_versions.has_buffer(module, name):
        origins.note(session, module, name)


def describe(session: Session, replicas: models.Replicas) -> None:
    state = session.state(_Layouts)
    state.described += 1
    if state.described > _MOST_MODELS or not replicas.members:
        return
    suffix = f" of model {replicas.number}" if replicas.number > 1 else ""
    wrapped_at = session.journal.user_line()
    for are_buffers, listed in ((False, torch_versions.parameters_of), (True, torch_versions.buffers_of)):
        entries = [
            (prefix + name, origins.of(session, module, name) or wrapped_at)
            for prefix, module in replicas.named_modules()
            for name, _ in listed(module)
            if not replicas.ignores(prefix + name)
        ]
        names = [name for name, _ in entries]
        hashes = {"order": identifier(names), "names": identifier(sorted(names)), "replicas": replicas.members}
        first = entries[:_MOST_NAMES]
        session.journal.note("layout", model=suffix, are_buffers=are_buffers, first=first, **hashes)
