"""Writes a rank's summaries to a file beside its journal. docs/compare.md has the format."""

import ctypes
import json
import struct
import time
from typing import Any, NamedTuple

import torch

from tracediff._record.numbers import summaries

MAGIC = b"tracediff numbers 1\n"


class Entry(NamedTuple):
    """What a row is a summary of."""

    stage: str
    name: str
    #: Which input or output of a module, or which state of an optimizer.
    part: str = ""
    #: Of this rank's piece. For what a module reads or gives, only the last dimension.
    shape: tuple[int, ...] = ()
    #: The whole tensor's shape and this piece's offset, if a DTensor declares them.
    placement: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    epsilon: float = 0.0
    flags: tuple[str, ...] = ()
    #: An index into the step's settings.
    group: int | None = None
    at: tuple[str, int] | None = None


class Row(NamedTuple):
    entry: Entry
    elements: int
    #: On the device.
    summary: Any


class NumbersFile:
    def __init__(self, path: str, identity: dict[str, object]) -> None:
        self._path, self._identity = path, identity | {"started": time.time()}
        self._ids: dict[Entry, int] = {}
        self._has_begun = False

    def write(self, head: dict[str, object], rows: list[Row], numbers: Any) -> None:
        """`numbers` has each row's summary, on the host."""
        new = list(dict.fromkeys(row.entry for row in rows if row.entry not in self._ids))
        self._ids |= {entry: len(self._ids) + index for index, entry in enumerate(new)}
        columns = [(self._ids[row.entry], row.elements, _most_numbers(row)) for row in rows]
        ids = torch.tensor(columns, dtype=torch.float32, device="cpu").view(-1, 3)
        is_kept = torch.arange(summaries.LENGTH, device="cpu") < ids[:, 2:]
        table = torch.cat([ids[:, :2], numbers.where(is_kept, torch.nan)], 1)
        text = json.dumps({**self._identity, **head, "entries": new}, separators=(",", ":")).encode()
        with open(self._path, "ab") as file:
            file.write(b"" if self._has_begun else MAGIC)
            file.write(
                struct.pack("<II", len(text), len(rows)) + text + ctypes.string_at(table.data_ptr(), table.nbytes)
            )
        self._has_begun = True


def _most_numbers(row: Row) -> int:
    """A loss needs its sign."""
    return 2 if row.entry.stage == "loss" else summaries.most_numbers(row.elements)
