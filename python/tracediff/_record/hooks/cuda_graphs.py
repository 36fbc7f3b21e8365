"""Records a CUDA graph's collectives and marks at each replay, and not when they are captured."""

from typing import Any, NamedTuple

from tracediff._core import Capture
from tracediff._record import graphs, lifecycle, objects, torch_versions, wrapping
from tracediff._record.numbers.fetching import unseen
from tracediff._record.session import Session
from tracediff._record.torch_versions import Target

_ATTRIBUTE = "_tracediff_capture"
_METHODS = ("capture_begin", "capture_end", "replay")
_Replayed = tuple[dict[int, int], tuple[int, int] | None]


class _Captured(NamedTuple):
    #: A capture refers to groups by the ids that one journal gave them.
    session_token: str
    capture: Capture


def install() -> None:
    for module, name, _ in torch_versions.GRAPH_CLASSES:
        begin, end, replay = (Target(module, f"{name}.{method}") for method in _METHODS)
        wrapping.wrap(begin, lambda args, _: lifecycle.recording(_begin, args[0]), _if_refused)
        wrapping.wrap(end, lambda args, _: args[0], _end)
        wrapping.wrap(replay, lambda args, _: lifecycle.recording(_replay, args[0]), _after_replay)


def _begin(session: Session, graph: Any) -> Any:
    captured = objects.attributes(graph)[_ATTRIBUTE] = _Captured(session.token, Capture())
    session.completions.begin_capture()
    graphs.open_captures.append(captured.capture)
    return graph


def _if_refused(session: Session, graph: Any, result: object, error: BaseException | None) -> None:
    if error is not None:
        _end(session, graph, result, error)


def _end(session: Session, graph: Any, result: object, error: BaseException | None) -> None:
    capture = _capture_of(session, graph)
    if capture is not None and capture in graphs.open_captures:
        graphs.open_captures.remove(capture)
        session.completions.end_capture()
        session.journal.working()


def _replay(session: Session, graph: Any) -> _Replayed | None:
    latest, last = session.journal.replay(_capture_of(session, graph))
    # A job that only replays its backward pass has no other moment for this.
    with unseen():
        session.fetches.collect()
    return (latest, last) if latest else None


def _after_replay(session: Session, replayed: _Replayed, result: object, error: BaseException | None) -> None:
    if error is None and not graphs.open_captures:
        session.device_queue.after_replay(*replayed)


def _capture_of(session: Session, graph: Any) -> Capture | None:
    captured: _Captured | None = objects.attributes(graph).get(_ATTRIBUTE)
    return captured.capture if captured is not None and captured.session_token == session.token else None
