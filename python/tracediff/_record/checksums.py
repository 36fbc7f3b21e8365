"""The optional checksums of replicated parameters. On a GPU they are read a step later, so nothing waits."""

import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tracediff._record import cuda, models
from tracediff._record.facts import write_fact
from tracediff._record.session import Session

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


class _Round(NamedTuple):
    step: int
    group: str
    names: list[str]
    sums: Any
    copied: Any


@dataclass
class _Rounds:
    unread: list[_Round] = field(default_factory=list)


def after_step(session: Session, optimizer: Any) -> None:
    state: _Rounds = session.state(_Rounds)
    if cuda.is_capturing():
        return
    if session.steps % session.settings.checksum_every == 0:
        by_place: dict[tuple[str, Any], list[tuple[str, Any]]] = {}
        for parameter, tensor in models.replicated_by(optimizer):
            if type(tensor) is torch.nn.Parameter and parameter.replicas is not None:
                by_place.setdefault((parameter.replicas.group, tensor.device), []).append((parameter.name, tensor))
        state.unread += [_begin(session.steps, group, device, named) for (group, device), named in by_place.items()]
    while state.unread and (state.unread[0].copied is None or state.unread[0].copied.query()):
        step, group, names, sums, _ = state.unread.pop(0)
        # The sum of a scalar is its value, and a recording holds no values.
        hashed = [zlib.crc32(str(total).encode()) for total in sums.tolist()]
        write_fact(
            session.journal, "checksums", step=step, group=group, parameters=list(zip(names, hashed, strict=True))
        )


def _begin(step: int, group: str, device: Any, named: list[tuple[str, Any]]) -> _Round:
    # Summing the bits as integers is exact, whatever order the device adds them in.
    bits = (tensor.detach().reshape(-1).view(_INTEGER_OF_WIDTH[tensor.element_size()]) for _, tensor in named)
    sums, copied = torch.stack([part.sum(dtype=torch.int64) for part in bits]), None
    if device.type == "cuda":
        sums, copied = sums.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record(torch.cuda.current_stream(device))
    return _Round(step, group, [name for name, _ in named], sums, copied)
