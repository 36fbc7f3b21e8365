"""Records batches as a DataLoader hands them out, and which samples each pass asks for."""

import contextlib
import numbers
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset, dataloader

from tracediff._record import guard, lifecycle
from tracediff._record.session import Session

_ATTRIBUTE = "_tracediff_pass"


@dataclass
class _Passes:
    count: int = 0
    begun_at: Counter[object] = field(default_factory=Counter)


@dataclass
class _Pass:
    session: str
    id: int
    indexed: bool
    batches: int | None
    #: Every index so far is in the journal, and the end is not yet.
    whole: bool = True


def install() -> None:
    iterator = dataloader._BaseDataLoaderIter
    guard.wrap(iterator, "_reset", lambda args, _: args[0].__dict__.pop(_ATTRIBUTE, None))
    guard.wrap(iterator, "_next_index", _token, _after_index)
    guard.wrap(iterator, "__next__", _token, _after_batch)


def _token(args: tuple[Any, ...], kwargs: object) -> tuple[Any] | None:
    return (args[0],) if lifecycle.for_training() else None


def _length(sized: Any) -> int | None:
    with contextlib.suppress(Exception):
        return len(sized)
    return None


def _pass_of(session: Session, iterator: Any) -> _Pass:
    known: _Pass | None = iterator.__dict__.get(_ATTRIBUTE)
    if known is not None and known.session == session.token:
        return known
    state: _Passes = session.state(_Passes)
    indexed = not isinstance(iterator._dataset, IterableDataset)
    length = _length(iterator._dataset) if indexed else None
    place = (*((frame.f_code.co_filename, frame.f_lineno) for frame in session.journal.user_frames(1)), length)
    sampler = type(getattr(iterator._index_sampler, "sampler", iterator._index_sampler)).__name__
    session.journal.begin_pass(state.count, state.begun_at[place], length, sampler if indexed else "")
    begun = _Pass(session.token, state.count, indexed, _length(iterator._index_sampler) if indexed else None)
    begun.whole = iterator._num_yielded <= 1
    state.count += 1
    state.begun_at[place] += 1
    iterator.__dict__[_ATTRIBUTE] = begun
    return begun


def _after_index(session: Session, token: tuple[Any], indices: Any, error: BaseException | None) -> None:
    current = _pass_of(session, token[0])
    if error is None and current.indexed and current.whole:
        listed = indices if isinstance(indices, (list, tuple)) else [indices]
        # Anything but plain numbers could be a tensor on a GPU, or a key that is itself data.
        plain = [int(index) for index in listed if type(index) is int or isinstance(index, numbers.Integral)]
        fits = len(plain) == len(listed) and min(plain, default=0) >= 0 and max(plain, default=0) < 1 << 63
        current.whole = fits and session.journal.samples(current.id, plain)


def _after_batch(session: Session, token: tuple[Any], batch: object, error: BaseException | None) -> None:
    current = _pass_of(session, token[0])
    if error is None:
        session.journal.mark("batch")
        if not current.indexed:
            session.journal.samples(current.id, [])
    # Some trainers stop at the length, and never see the iterator end.
    if current.whole and (isinstance(error, StopIteration) or token[0]._num_yielded == current.batches):
        current.whole = False
        session.journal.end_pass(current.id)
