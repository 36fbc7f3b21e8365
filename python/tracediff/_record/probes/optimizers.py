"""Records optimizer steps."""

import sys
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tracediff._record import checksums, guard, lifecycle, marks, models, origins, torch_versions, wrapping
from tracediff._record.numbers.fingerprints import Fingerprints
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session
from tracediff._record.threads import is_training_thread

#: How many frames may lie between an optimizer's step and that of another which it wraps.
_WRAPPER_FRAMES = 8


@dataclass
class _Optimizer:
    reference: "weakref.ref[Any]"
    fingerprints: Fingerprints
    replicated_elements: int = 0


@dataclass
class _Optimizers:
    #: A dict of the optimizers themselves would call their `__hash__`.
    by_address: dict[int, _Optimizer] = field(default_factory=dict)
    count: int = 0


def _install(patches: Patches) -> None:
    wrapping.wrap(
        patches, torch_versions.ADD_PARAMETER_GROUP, lambda args, _: lifecycle.with_session(origins.note, args[0])
    )
    patches.on_removal(register_optimizer_step_pre_hook(_pre_hook).remove)
    patches.on_removal(register_optimizer_step_post_hook(_hook).remove)


@guard.never_compiled
def _pre_hook(optimizer: Any, args: object, kwargs: object) -> None:
    if not is_dynamo_compiling():
        guard.shielded(_before_step, optimizer, sys._getframe(1))


def _before_step(optimizer: Any, stepping: FrameType) -> None:
    session = lifecycle.for_training()
    if session is not None and not _is_nested(stepping) and is_training_thread(session):
        _known(session, optimizer).fingerprints.before_step(session, optimizer)


def _known(session: Session, optimizer: Any) -> _Optimizer:
    state = session.state(_Optimizers)
    known = state.by_address.get(id(optimizer))
    if known is None or known.reference() is not optimizer:
        known = state.by_address[id(optimizer)] = _Optimizer(weakref.ref(optimizer), Fingerprints(state.count))
        state.count += 1
    return known


@guard.never_compiled
def _hook(optimizer: Any, args: object, kwargs: object) -> None:
    if not is_dynamo_compiling():
        guard.shielded(_after_step, optimizer, sys._getframe(1))


def _after_step(optimizer: Any, stepping: FrameType) -> None:
    session = lifecycle.for_training()
    if session is None or _is_nested(stepping) or not is_training_thread(session):
        return
    known = _known(session, optimizer)
    known.replicated_elements = known.replicated_elements or _replicated_elements(optimizer)
    marks.mark(session, "step", known.replicated_elements)
    known.fingerprints.after_step(session, optimizer)
    if session.settings.checksum_every:
        checksums.after_step(session, optimizer)
    session.steps += 1
    session.profiler.after_step()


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
    changes="Registers torch's global hooks before and after a step, and wraps `Optimizer.add_param_group`.",
    noticeable="A few small ops of its own run in some steps. Your profiler shows them.",
)
