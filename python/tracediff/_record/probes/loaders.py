"""Records batches as a DataLoader hands them out, and which samples each pass asks for."""

import numbers
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import distributed, sampler

from tracediff._record import guard, lengths, lifecycle, objects, origins, torch_versions, wrapping
from tracediff._record.numbers import batches
from tracediff._record.patches import Patches, Probe
from tracediff._record.probes import samplers
from tracediff._record.session import Session
from tracediff._record.threads import is_training_thread


@dataclass
class _Pass:
    id: int
    #: Every index so far is in the journal.
    whole: bool


@dataclass
class _Passes:
    count: int = 0
    begun_at: Counter[object] = field(default_factory=Counter)
    of_iterator: objects.Notes[_Pass] = field(default_factory=objects.Notes)


def _install(patches: Patches) -> None:
    wrapping.wrap(patches, torch_versions.LOADER_INIT, lambda args, _: args[0], _after_init)
    wrapping.wrap(patches, torch_versions.LOADER_RESET, lambda args, _: lifecycle.with_session(_reset, args[0]))
    wrapping.wrap(patches, torch_versions.LOADER_NEXT_INDEX, _iterator, _after_index)
    wrapping.wrap(patches, torch_versions.LOADER_NEXT_BATCH, _before_batch, _after_batch)
    wrapping.wrap(patches, torch_versions.LOADER_LENGTH, lambda args, _: args[0], _after_length)
    wrapping.wrap(patches, torch_versions.WORKER_LOOP, lambda args, kwargs: lifecycle.watch_worker())
    # torch's samplers ask for the dataset's length at each pass, and this overhears the answer.
    for module in (sampler, distributed):
        patches.set(module, "len", _overheard_len)


def _index_sampler(loader: object) -> object:
    own = objects.attributes(loader)
    return own.get("sampler") if own.get("batch_sampler") is None else own["batch_sampler"]


def _after_init(session: Session, loader: object, result: object, error: BaseException | None) -> None:
    # An iterator knows its loader's sampler, and not the loader.
    origins.note(session, _index_sampler(loader), "loader")


def _reset(session: Session, iterator: object) -> None:
    session.state(_Passes).of_iterator.forget(iterator)


@guard.never_compiled
def _overheard_len(sized: Any) -> int:
    length = len(sized)
    if type(sized) is not list:
        guard.shielded(lengths.remember, sized, length)
    return length


def _after_length(session: Session, loader: object, length: object, error: BaseException | None) -> None:
    if type(length) is int:
        lengths.remember(_index_sampler(loader), length)


def _iterator(args: tuple[Any, ...], kwargs: object) -> Any:
    return args[0] if lifecycle.for_training() else None


def _before_batch(args: tuple[Any, ...], kwargs: object) -> tuple[object, int] | None:
    return (args[0], time.monotonic_ns()) if lifecycle.for_training() else None


def _pass_of(session: Session, iterator: object) -> _Pass:
    state = session.state(_Passes)
    if (known := state.of_iterator.get(iterator)) is not None:
        return known
    loader = torch_versions.loader_iterator(iterator)
    length = lengths.known(loader.dataset) if loader.is_indexed else None
    place = (*((frame.f_code.co_filename, frame.f_lineno) for frame in session.journal.user_frames(1)), length)
    name = type(objects.attributes(loader.index_sampler).get("sampler", loader.index_sampler)).__name__
    session.journal.begin_pass(state.count, state.begun_at[place], length, name if loader.is_indexed else "")
    if (made_at := origins.of(session, loader.index_sampler, "loader")) is not None:
        session.journal.note("loader", pass_id=state.count, at=made_at)
    samplers.describe(session, state.count, loader.index_sampler)
    begun = state.of_iterator.set(iterator, _Pass(state.count, loader.batches_yielded <= 1))
    state.count += 1
    state.begun_at[place] += 1
    return begun


def _after_index(session: Session, iterator: object, indices: Any, error: BaseException | None) -> None:
    current = _pass_of(session, iterator)
    if error is None and current.whole and torch_versions.loader_iterator(iterator).is_indexed:
        listed = indices if type(indices) is list or type(indices) is tuple else [indices]
        plain = [int(index) for index in listed if _is_plain_integer(type(index))]
        fits = len(plain) == len(listed) and min(plain, default=0) >= 0 and max(plain, default=0) < 1 << 63
        current.whole = fits and session.journal.samples(current.id, plain)


def _is_plain_integer(kind: type) -> bool:
    """Any other index could be a tensor on a GPU, a key that is itself data, or an object of the user's."""
    return kind is int or (kind.__module__ == "numpy" and issubclass(kind, numbers.Integral))


def _after_batch(session: Session, begun: tuple[object, int], batch: object, error: BaseException | None) -> None:
    iterator, began_ns = begun
    current, loader = _pass_of(session, iterator), torch_versions.loader_iterator(iterator)
    if error is None:
        if is_training_thread(session):
            session.journal.mark("batch", (time.monotonic_ns() - began_ns) // 1000, None)
        if not loader.is_indexed:
            session.journal.samples(current.id, [])
        batches.describe(session, current.id, loader.batches_yielded, batch)
    # Some trainers stop at the length, and never see the iterator end.
    is_last = loader.is_indexed and loader.batches_yielded == lengths.known(loader.index_sampler)
    if current.whole and (type(error) is StopIteration or is_last):
        session.journal.end_pass(current.id)


PROBE = Probe(
    "data loaders",
    install=_install,
    changes="Wraps the constructor and `__len__` of `DataLoader`, three methods of its iterator and the loop "
    "of its workers. It gives the modules of torch's samplers a `len` that overhears the dataset's length.",
    noticeable="A traceback through it has one more frame. Each worker has one more thread, which looks once a "
    "second for a fetch that lasts long.",
)
