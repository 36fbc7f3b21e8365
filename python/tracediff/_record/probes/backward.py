"""Records each backward pass, with the graph that it is about to run."""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracediff import _core
from tracediff._record import (
    backward_graphs,
    devices,
    errors,
    graphs,
    lifecycle,
    marks,
    torch_versions,
    wrapping,
)
from tracediff._record.backward_graphs import BackwardGraphs
from tracediff._record.numbers import finite
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session
from tracediff._record.steps.recorder import StepRecorder
from tracediff._record.threads import BackwardPass, Threads, is_training_thread

_UNKNOWN_GRAPH = _core.Graph([], [], False)


@dataclass
class _Described:
    devices: bool = False


class _Begun(NamedTuple):
    is_marked: bool
    #: None for a pass inside another, as reentrant checkpointing makes.
    outermost: BackwardPass | None
    roots: Any = ()
    graph: backward_graphs.Begun | None = None


def _install(patches: Patches) -> None:
    wrapping.wrap(patches, torch_versions.RUN_BACKWARD, _before, _after)


def _before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Begun | None:
    # `autograd.grad`, which compilers also use while tracing, gives no parameter a gradient.
    session = lifecycle.for_training() if kwargs.get("accumulate_grad") else None
    if session is None:
        return None
    session.profiler.before_backward()
    threads, stack, is_marked = session.state(Threads), session.journal.stack(), is_training_thread(session)
    graph = _mark(session, args[0], stack) if is_marked else None
    if torch_versions.is_in_backward():
        return _Begun(is_marked, None)
    if is_marked and not any(running.is_marked for running in threads.passes):
        session.journal.restart_buckets(None)
        finite.check_loss(session, args[0])
        if session.settings.numbers:
            session.state(StepRecorder).before_backward(session, args[0])
    threads.first_thread_trains |= threading.get_ident() == session.thread
    outermost = BackwardPass(threading.get_ident(), stack, is_marked)
    # A thread runs one outermost pass at a time, so an earlier one of its own ended unseen.
    for ended in [running for running in threads.passes if running.thread == outermost.thread]:
        threads.passes.remove(ended)
    threads.passes.append(outermost)
    _announce(session, threads.passes)
    return _Begun(is_marked, outermost, args[0], graph)


def _announce(session: Session, passes: list[BackwardPass]) -> None:
    session.journal.set_backward_passes(hash(tuple((one.thread, one.stack.id, one.is_marked) for one in list(passes))))


def _mark(session: Session, roots: Any, stack: _core.Stack) -> backward_graphs.Begun | None:
    described, capture = session.state(_Described), graphs.current_capture()
    graph, begun = _UNKNOWN_GRAPH, None
    with torch_versions.without_torch_function():
        if not described.devices:
            described.devices = True
            graph, leaves = backward_graphs.walk(roots)
            session.describe(parameter_devices=sorted({str(torch_versions.device_of(leaf)) for leaf in leaves}))
            devices.describe_visible(session)
        if session.settings.detail == "collectives":
            pass
        elif capture is not None or torch_versions.is_in_backward():
            graph = backward_graphs.walk(roots)[0]
        else:
            begun = session.state(BackwardGraphs).begin(session, roots, stack)
            graph = begun.graph
    session.journal.backward(stack, graph, capture)
    return begun


def _after(session: Session, begun: _Begun, result: object, error: BaseException | None) -> None:
    passes = session.state(Threads).passes
    if begun.outermost is not None and begun.outermost in passes:
        passes.remove(begun.outermost)
        _announce(session, passes)
        if session.settings.numbers and begun.is_marked and error is None:
            session.state(StepRecorder).after_backward(session)
    if begun.graph is not None:
        with torch_versions.without_torch_function():
            session.state(BackwardGraphs).end(session, begun.roots, begun.graph)
    # A pass that failed for want of a peer is where the rank was held up, so it stays open.
    lost_peers = error is not None and _core.is_communication_error(type(error).__name__, errors.message_of(error))
    if begun.is_marked and not lost_peers:
        marks.mark(session, "backward_end")


PROBE = Probe(
    "backward passes",
    install=_install,
    changes="Wraps the private function that starts the autograd engine.",
    noticeable="A traceback through it has one more frame. The loss is read, on a GPU without a wait.",
)
