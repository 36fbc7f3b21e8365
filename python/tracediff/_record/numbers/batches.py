"""Takes fingerprints of the first batches of a loader, to show whether two ranks read the same."""

from itertools import islice
from typing import Any

from torch import Tensor

from tracediff._record import graphs, objects
from tracediff._record.facts import identifier
from tracediff._record.numbers import summaries
from tracediff._record.numbers.fetching import plain, unseen
from tracediff._record.session import Session

_FIRST_PASSES, _FIRST_BATCHES = 8, 4
_MOST_PARTS = 32


def describe(session: Session, pass_id: int, count: int, batch: object) -> None:
    """`count` is the number of batches that the pass has given, this one included."""
    if pass_id >= _FIRST_PASSES or count > _FIRST_BATCHES or graphs.open_captures:
        return

    def write(found: dict[int, summaries.Found]) -> None:
        if found:
            parts = [part.summary[1:] or part.summary for _, part in sorted(found.items())]
            session.journal.note("batch", pass_id=pass_id, hash=identifier(parts))

    with unseen():
        values = [plain(tensor) for tensor in _tensors(batch)]
        # A batch may differ in just the part that cannot be read.
        if all(value is not None for value in values):
            summaries.begin(session.fetches, values, write)


def _tensors(batch: object) -> list[Any]:
    """Empty unless the batch is made of nothing but tensors, tuples, lists and dicts."""
    parts, tensors = [batch], []
    for part in parts:
        if objects.is_a(part, Tensor):
            tensors.append(part)
        elif type(part) is dict:
            parts.extend(islice(part.values(), _MOST_PARTS))
        elif type(part) is list or type(part) is tuple:
            parts.extend(part[:_MOST_PARTS])
        else:
            return []
        if len(parts) > _MOST_PARTS:
            return []
    return tensors
