"""The optional checksums of replicated parameters. On a GPU they are read a step later, so nothing waits."""

import zlib
from functools import partial
from typing import Any

import torch

from tracediff._record import graphs, models, torch_versions
from tracediff._record.session import Session

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
#: Elements are widened to int64 this many at a time, which takes 16 MB.
_CHUNK_ELEMENTS = 1 << 21


def after_step(session: Session, optimizer: Any) -> None:
    if graphs.open_captures:
        return
    fetches = session.fetches
    with torch_versions.without_torch_function(), torch_versions.without_torch_dispatch():
        if session.steps % session.settings.checksum_every == 0:
            for (group, _), named in _by_group_and_device(optimizer).items():
                sums = torch.stack([_sum_of_bits(tensor) for _, tensor in named])
                fetches.begin(sums, partial(_write, session, session.steps, group, [name for name, _ in named]))
        fetches.collect()


def _by_group_and_device(optimizer: Any) -> dict[tuple[str, Any], list[tuple[str, Any]]]:
    found: dict[tuple[str, Any], list[tuple[str, Any]]] = {}
    for parameter, tensor in models.replicated_by(optimizer):
        if type(tensor) is torch.nn.Parameter and parameter.replicas is not None:
            found.setdefault((parameter.replicas.group, tensor.device), []).append((parameter.name, tensor))
    return found


def _write(session: Session, step: int, group: str, names: list[str], sums: Any) -> None:
    # The sum of a scalar is its value, and a recording holds no values.
    hashed = [zlib.crc32(str(total).encode()) for total in sums.tolist()]
    session.journal.note("checksums", step=step, group=group, parameters=list(zip(names, hashed, strict=True)))


def _sum_of_bits(tensor: Any) -> Any:
    """Summing the bits as integers is exact, whatever order the device adds them in."""
    # In the order of memory, a dense tensor of any layout is flat without a copy.
    in_memory = tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    bits = in_memory.reshape(-1).view(_INTEGER_OF_WIDTH[tensor.element_size()])
    # One buffer serves all chunks, since a sum would allocate a wide copy of each.
    wide = bits.new_empty(min(bits.numel(), _CHUNK_ELEMENTS), dtype=torch.int64)
    total = wide.new_zeros(())
    for chunk in bits.split(_CHUNK_ELEMENTS):
        total += wide[: chunk.numel()].copy_(chunk).sum()
    return total
