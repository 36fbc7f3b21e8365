"""Switches the native line tracer on for the calling thread, and gives way to debuggers and coverage."""

import ctypes
import sys

from tracediff._core import Journal, Tracer, start_skipping_libraries, stop_skipping_libraries
from tracediff._record import privacy
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session

if sys.version_info >= (3, 12):
    _EVENTS = {
        "PY_START": "on_start",
        "PY_RESUME": "on_start",
        "LINE": "on_line",
        "PY_RETURN": "on_return",
        "PY_YIELD": "on_return",
        "PY_UNWIND": "on_unwind",
        "RAISE": "on_raise",
    }

    def _follow(journal: Journal, text_key: int) -> Tracer | None:
        # Tools 0 to 2 and 5 are reserved for debuggers, coverage, profilers and optimisers.
        tool = next((tool for tool in (4, 3) if sys.monitoring.get_tool(tool) is None), None)
        if tool is None:
            return None
        tracer = Tracer(journal, sys.monitoring.DISABLE, True, text_key)
        callbacks = {getattr(sys.monitoring.events, event): getattr(tracer, name) for event, name in _EVENTS.items()}
        sys.monitoring.use_tool_id(tool, "tracediff")
        for event, callback in callbacks.items():
            sys.monitoring.register_callback(tool, event, callback)
        sys.monitoring.set_events(tool, sum(callbacks))
        return tracer

    def _remove(tracer: Tracer) -> None:
        for tool in (4, 3):
            if sys.monitoring.get_tool(tool) == "tracediff":
                sys.monitoring.set_events(tool, 0)
                for event in _EVENTS:
                    sys.monitoring.register_callback(tool, getattr(sys.monitoring.events, event), None)
                sys.monitoring.free_tool_id(tool)

else:
    _set_trace = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(("PyEval_SetTrace", ctypes.pythonapi))

    def _attach(tracer: Tracer) -> None:
        _set_trace(Tracer.function_address(), tracer)

    def _follow(journal: Journal, text_key: int) -> Tracer | None:
        # A thread has one trace function. One that is there stays, and one that comes later replaces ours.
        if sys.gettrace() is not None:
            return None
        tracer = Tracer(journal, _attach, False, text_key)
        _attach(tracer)
        return tracer

    def _remove(tracer: Tracer) -> None:
        if sys.gettrace() is tracer:
            sys.settrace(None)


def _start(session: Session, patches: Patches) -> None:
    if session.settings.detail != "collectives":
        key = privacy.text_key(session.settings.text_key, session.settings.folder)
        if (tracer := _follow(session.journal, key)) is not None:
            session.tracer = tracer
            patches.on_removal(lambda: _remove(tracer))


def _start_evaluator(session: Session, patches: Patches) -> None:
    if session.tracer is not None:
        patches.on_removal(stop_skipping_libraries)
        start_skipping_libraries()


PROBE = Probe(
    "lines",
    start=_start,
    changes="Follows your own code in the thread that began recording, with `sys.monitoring` from Python 3.12 and with "
    "a trace function before.",
    noticeable="Before Python 3.12 `sys.gettrace()` is not `None`. A debugger or coverage takes that hook over, and "
    "reports then give call sites instead of branches.",
    versions="Not with `--detail collectives`",
)
EVALUATOR = Probe(
    "untraced libraries",
    start=_start_evaluator,
    changes="Sets a frame evaluator, as `torch.compile` does, which switches the trace function off in libraries. It "
    "writes one flag of the interpreter's private state.",
    noticeable="Each call takes some of the C stack, as on Python 3.10. The evaluator removes itself once any thread "
    "has used an eighth of its stack.",
    versions="Python 3.11.4 and later 3.11, on Linux",
)
