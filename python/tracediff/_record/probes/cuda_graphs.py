"""Records a CUDA graph's collectives and marks at each replay, and not when they are captured."""

from typing import Any

from tracediff._core import Capture
from tracediff._record import graphs, lifecycle, objects, torch_versions, wrapping
from tracediff._record.numbers.fetching import unseen
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session
from tracediff._record.torch_versions import Target

_METHODS = ("capture_begin", "capture_end", "replay")
_Replayed = tuple[dict[int, int], tuple[int, int] | None]


class _Captures(objects.Notes[Capture]):
    pass


def _install(patches: Patches) -> None:
    for module, name, _ in torch_versions.GRAPH_CLASSES:
        begin, end, replay = (Target(module, f"{name}.{method}") for method in _METHODS)
        wrapping.wrap(patches, begin, lambda args, _: lifecycle.with_session(_begin, args[0]), _if_refused)
        wrapping.wrap(patches, end, lambda args, _: args[0], _end)
        wrapping.wrap(patches, replay, lambda args, _: lifecycle.with_session(_replay, args[0]), _after_replay)


def _begin(session: Session, graph: Any) -> Any:
    capture = session.state(_Captures).set(graph, Capture())
    session.journal.set_capturing(True)
    session.completions.begin_capture()
    graphs.open_captures.append(capture)
    return graph


def _if_refused(session: Session, graph: Any, result: object, error: BaseException | None) -> None:
    if error is not None:
        _end(session, graph, result, error)


def _end(session: Session, graph: Any, result: object, error: BaseException | None) -> None:
    capture = session.state(_Captures).get(graph)
    if capture is not None and capture in graphs.open_captures:
        graphs.open_captures.remove(capture)
        session.journal.set_capturing(bool(graphs.open_captures))
        session.completions.end_capture()
        session.journal.working()


def _replay(session: Session, graph: Any) -> _Replayed | None:
    latest, last = session.journal.replay(session.state(_Captures).get(graph))
    # A job that only replays its backward pass has no other moment for this.
    with unseen():
        session.fetches.collect()
    return (latest, last) if latest else None


def _after_replay(session: Session, replayed: _Replayed, result: object, error: BaseException | None) -> None:
    if error is None and not graphs.open_captures:
        session.device_queue.after_replay(*replayed)


PROBE = Probe(
    "CUDA graphs",
    install=_install,
    changes="Wraps `capture_begin`, `capture_end` and `replay` of torch's graph classes.",
    noticeable="An event is recorded on the stream after each replay that holds a collective.",
)
