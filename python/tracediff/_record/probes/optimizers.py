"""Records optimizer steps."""

import sys
import threading
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tracediff._record import guard, lifecycle, marks, models, origins, torch_versions, wrapping
from tracediff._record.numbers.optimizers import Optimizers
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session
from tracediff._record.steps.recorder import StepRecorder
from tracediff._record.threads import is_training_thread

#: How many frames may lie between an optimizer's step and that of another which it wraps.
_WRAPPER_FRAMES = 8


def _install(patches: Patches) -> None:
    wrapping.wrap(
        patches, torch_versions.ADD_PARAMETER_GROUP, lambda args, _: lifecycle.with_session(origins.note, args[0])
    )
    patches.on_removal(register_optimizer_step_pre_hook(_pre_hook).remove)
    patches.on_removal(register_optimizer_step_post_hook(_hook).remove)
    patches.set(Optimizer, "__del__", _finalize)


def _start(session: Session, patches: Patches) -> None:
    session.last_checks.append(lambda: session.state(Optimizers).check_all_at_end(session))


@guard.never_compiled
def _finalize(optimizer: object) -> None:
    """A job that trains in a function has dropped its weights by the time that it ends."""
    lifecycle.recording(_before_freeing, optimizer)


def _before_freeing(session: Session, optimizer: object) -> None:
    known = session.state(Optimizers).forget(optimizer)
    # Another thread has another stream, and could read a step that is half done.
    if known is not None and threading.get_ident() == session.thread:
        known.fingerprints.at_end(session, optimizer)


@guard.never_compiled
def _pre_hook(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_dynamo_compiling():
        guard.shielded(_before_step, optimizer, sys._getframe(1), _has_closure(args, kwargs))


def _before_step(optimizer: Any, stepping: FrameType, has_closure: bool) -> None:
    session = lifecycle.for_training()
    if session is not None and not _is_nested(stepping) and is_training_thread(session):
        optimizers = session.state(Optimizers)
        optimizers.stepping = optimizers.known(optimizer)
        optimizers.stepping.fingerprints.before_step(session, optimizer)
        if session.settings.numbers:
            session.state(StepRecorder).before_optimizer(session, optimizer, has_closure)


@guard.never_compiled
def _hook(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_dynamo_compiling():
        guard.shielded(_after_step, optimizer, sys._getframe(1), _has_closure(args, kwargs))


def _after_step(optimizer: Any, stepping: FrameType, has_closure: bool) -> None:
    session = lifecycle.for_training()
    if session is None or not is_training_thread(session):
        return
    optimizers = session.state(Optimizers)
    if _is_nested(stepping):
        if optimizers.stepping is not None:
            optimizers.stepping.fingerprints.inner_step(session, optimizer)
        if session.settings.numbers:
            session.state(StepRecorder).after_inner_optimizer(session, optimizer)
        return
    known = optimizers.known(optimizer)
    known.replicated_elements = known.replicated_elements or _replicated_elements(optimizer)
    marks.mark(session, "step", known.replicated_elements)
    known.fingerprints.after_step(session, optimizer)
    if session.settings.numbers:
        session.state(StepRecorder).after_optimizer(session, optimizer, has_closure)
    session.steps += 1
    session.profiler.after_step()


@guard.never_compiled
def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Then the forward and backward passes run within the step."""
    return callable(args[1] if len(args) > 1 else kwargs.get("closure"))


def _replicated_elements(optimizer: Any) -> int:
    with torch_versions.without_torch_function():
        return sum(torch_versions.shape_of(tensor).numel() for _, tensor in models.replicated_by(optimizer))


def _is_nested(stepping: FrameType) -> bool:
    """An optimizer that wraps or extends another runs the hook once for each."""
    frame = stepping.f_back
    for _ in range(_WRAPPER_FRAMES):
        if frame is None or frame.f_code is stepping.f_code:
            return frame is not None
        frame = frame.f_back
    return False


PROBE = Probe(
    "optimizers",
    install=_install,
    start=_start,
    changes="Registers torch's global hooks before and after a step, wraps `Optimizer.add_param_group`, and gives "
    "`Optimizer` a `__del__` that checks the weights for the last time.",
    noticeable="A few small ops of its own run in some steps. Your profiler shows them.",
)
