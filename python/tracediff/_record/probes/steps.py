"""With `--numbers`, shows the recorder of steps each call of a module, each clipping and each save."""

from typing import Any

from tracediff._record import lifecycle, objects, torch_versions, wrapping
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session
from tracediff._record.steps import recorder
from tracediff._record.steps.recorder import StepRecorder


def _install(patches: Patches) -> None:
    wrapping.wrap(patches, torch_versions.MODULE_CALL, _enter, _leave)
    for target in torch_versions.CLIPPING:
        wrapping.wrap_public(patches, target, lambda *_: lifecycle.with_session(_before_clipping))
    wrapping.wrap(patches, torch_versions.OPTIMIZER_STATE, lambda *_: lifecycle.with_session(_state_saved))
    wrapping.wrap(patches, torch_versions.AUTOCAST_ENTER, lambda args, _: _note_autocast(args[0]))
    wrapping.wrap(patches, torch_versions.PIPELINE_SHAPES, _begin_trial, _end_trial)
    patches.on_removal(recorder.autocast_types.clear)


def _start(session: Session, patches: Patches) -> None:
    if session.settings.numbers:
        session.last_checks.append(lambda: session.state(StepRecorder).close(session))


def _enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    session = lifecycle.for_training()
    return session and session.state(StepRecorder).enter(session, args[0], args[1:], kwargs)


def _leave(session: Session, entered: tuple[Any], result: object, error: BaseException | None) -> None:
    session.state(StepRecorder).leave(entered[0], result)


def _begin_trial(args: object, kwargs: object) -> object:
    session = lifecycle.for_training()
    if session is not None:
        session.state(StepRecorder).is_in_trial = True
    return session


def _end_trial(session: Session, token: object, result: object, error: BaseException | None) -> None:
    session.state(StepRecorder).is_in_trial = False


def _before_clipping(session: Session) -> None:
    session.state(StepRecorder).before_clipping(session)


def _state_saved(session: Session) -> None:
    session.state(StepRecorder).state_saved()


def _note_autocast(context: object) -> None:
    own = objects.attributes(context)
    if own.get("_enabled") is True and "fast_dtype" in own:
        recorder.autocast_types.add(own["fast_dtype"])


PROBE = Probe(
    "steps",
    install=_install,
    start=_start,
    needs_numbers=True,
    changes="Only with `--numbers`. Wraps the call of every module, torch's functions that clip gradients, "
    "`Optimizer.state_dict`, the entry into `autocast` and a pipeline stage's search for shapes. It puts a hook on "
    "the node of a model's output.",
    noticeable="A traceback has one more frame for each module. In a summarised step, ops of its own run for each "
    "module and parameter.",
)
