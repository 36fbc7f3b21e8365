"""Decides where a step begins and ends, and which steps are summarised."""

import threading
from typing import Any

import torch

from tracediff._record import graphs, models, torch_versions
from tracediff._record.numbers import summaries
from tracediff._record.numbers.fetching import unseen
from tracediff._record.session import Session
from tracediff._record.steps.file import NumbersFile
from tracediff._record.steps.forward import Call, Forward, epsilon_of
from tracediff._record.steps.step import Step, user_place

_FIRST_STEPS, _STEPS_AFTER_A_SAVE, _LONGEST_INTERVAL = 20, 3, 1024

#: The types that the process has asked autocast for. Compiled code does not show them.
autocast_types: set[Any] = set()


class StepRecorder:
    """A step has backward passes, and then one step of each optimizer. Whatever comes next begins another."""

    def __init__(self) -> None:
        #: A pipeline is running the loss only to find shapes.
        self.is_in_trial = False
        self._number = 0
        self._step: Step | None = None
        self._has_begun = self._is_in_backward = False
        self._stepped: set[int] = set()
        self._passes = self._usual_passes = 0
        self._saves, self._saved_at = 0, -_FIRST_STEPS
        self._forward: Forward | None = None
        #: The name of each module that is being called, or None where nothing is recorded.
        self._calls: list[str | None] = []
        self._places: dict[str, tuple[str, int] | None] = {}
        self._file: NumbersFile | None = None

    def _current(self, session: Session) -> Step | None:
        if self._stepped:
            self.close(session)
        if not self._has_begun:
            self._has_begun, self._step = True, Step(self._number) if self._is_due(session) else None
        return None if graphs.open_captures else self._step

    def _is_due(self, session: Session) -> bool:
        number = self._number
        if session.settings.numbers_steps:
            return any(first <= number <= last for first, last in session.settings.numbers_steps)
        is_sparse_one = number & (number - 1) == 0 or number % _LONGEST_INTERVAL == 0
        return number < _FIRST_STEPS or is_sparse_one or number < self._saved_at + _STEPS_AFTER_A_SAVE

    def close(self, session: Session) -> None:
        if self._step is not None and self._passes and not graphs.open_captures:
            self._file = self._file or NumbersFile(
                f"{session.stem}.tdn", {"run_id": session.settings.run_id, "attempt": session.attempt}
            )
            epsilon = max(map(epsilon_of, autocast_types), default=0.0)
            with unseen():
                self._step.write(session, self._file, {"passes": self._passes, "autocast_epsilon": epsilon})
        self._number, self._usual_passes = self._number + 1, self._passes
        self._step, self._has_begun, self._passes = None, False, 0
        self._stepped.clear()

    def state_saved(self) -> None:
        """A run that resumes from here is compared with the next steps."""
        upcoming = self._number + bool(self._stepped)
        if upcoming >= self._saved_at + _FIRST_STEPS or summaries.is_due(self._saves):
            self._saved_at = upcoming
        self._saves += 1

    def enter(self, session: Session, module: object, args: object, kwargs: object) -> tuple[Call | None] | None:
        """None if `leave` need not be called."""
        if threading.get_ident() != session.thread or torch_versions.is_in_backward():
            return None
        if not self._calls:
            if self.is_in_trial or not torch.is_grad_enabled() or (step := self._current(session)) is None:
                return None
            with unseen():
                self._forward = Forward(lambda: self._is_in_backward)
                step.passes.append(self._forward)
        call, step = None, self._step
        # A stage of a pipeline may have one in the place of each layer that another stage holds.
        is_placeholder = type(module) is torch.nn.Identity
        if step is not None and self._forward is not None and not graphs.open_captures and not is_placeholder:
            with unseen():
                if step.names.of(module) is None and (not self._calls or torch_versions.parameters_of(module)):
                    models.note_module(module)
                    step.open_model(module)
                # A wrapper has the name of what it wraps.
                if (named := step.names.of(module)) is not None and named.name not in self._calls[-1:]:
                    if named.name not in self._places:
                        self._places[named.name] = user_place(session)
                    call = self._forward.enter(module, named.name, self._places[named.name], args, kwargs)
        self._calls.append(call.name if call is not None else self._calls[-1] if self._calls else None)
        return (call,)

    def leave(self, call: Call | None, result: object) -> None:
        self._calls.pop()
        if self._forward is not None and not graphs.open_captures:
            with unseen():
                if call is not None:
                    self._forward.leave(call, result)
                if not self._calls:
                    self._forward.finish(result)

    def before_backward(self, session: Session, roots: Any) -> None:
        if self.is_in_trial:
            return
        if (step := self._current(session)) is not None:
            with unseen():
                step.loss(session, roots)
        self._passes, self._is_in_backward = self._passes + 1, True

    def after_backward(self, session: Session) -> None:
        self._is_in_backward = False
        # Only the last pass of a step matters, and the step before shows which that is.
        if self._step is not None and self._passes >= max(self._usual_passes, 1) and not graphs.open_captures:
            with unseen():
                self._step.gradients(session, is_at_clipping=False)

    def before_clipping(self, session: Session) -> None:
        if self._step is not None and not self._stepped and not graphs.open_captures:
            with unseen():
                self._step.gradients(session, is_at_clipping=True)

    def before_optimizer(self, session: Session, optimizer: object, has_closure: bool) -> None:
        if id(optimizer) in self._stepped or (has_closure and self._stepped):
            self.close(session)
        # Loading a checkpoint makes a step with no gradients, to create the state.
        if not (self._passes or has_closure):
            return
        step = self._step if self._stepped else self._current(session)
        if step is not None and not graphs.open_captures:
            with unseen():
                step.before_optimizer(session, optimizer)
                if not has_closure:
                    step.given_to_optimizer(session, optimizer)

    def after_optimizer(self, session: Session, optimizer: object, has_closure: bool) -> None:
        if not self._passes:
            return
        self._stepped.add(id(optimizer))
        if self._step is not None and not graphs.open_captures:
            with unseen():
                if has_closure:
                    self._step.given_to_optimizer(session, optimizer)
                self._step.after_optimizer(session, optimizer)

    def after_inner_optimizer(self, session: Session, optimizer: object) -> None:
        if self._step is not None:
            with unseen():
                self._step.note_settings(session, optimizer)
