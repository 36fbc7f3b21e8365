"""Checks what an optimizer trains: the weights before some of its steps, and the gradients and settings after."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tracediff._record import graphs, models, objects, origins, torch_versions
from tracediff._record.facts import identifier
from tracediff._record.numbers import selection, summaries
from tracediff._record.numbers.fetching import plain, unseen
from tracediff._record.numbers.finite import Sightings
from tracediff._record.numbers.selection import Described
from tracediff._record.numbers.summaries import Found
from tracediff._record.session import Session

_MOST_GROUPS = 8
_MOST_KINDS_OF_STEP = 16
#: A check takes host time for each tensor, so a model with more than these is checked less often.
_FEW_TENSORS = 64
_BUFFERS = ("buffer", "unsaved_buffer")


@dataclass
class _Check:
    #: The first keys of the fact.
    head: dict[str, Any]
    described: list[Described]
    #: A reference would keep the tensors alive if the step raised.
    addresses: list[int]
    had_gradient: list[bool]
    weights: dict[int, Found] = field(default_factory=dict)
    #: Those of the optimizers that this one's step runs.
    inner_settings: list[list[tuple[str, str]]] = field(default_factory=list)


@dataclass
class Fingerprints:
    """Of one optimizer."""

    ordinal: int
    steps: int = 0
    #: The next forward pass of DDP overwrites buffers that are still to be looked at.
    has_unseen_buffers: bool = False
    _check: _Check | None = None
    _last: dict[int, Described] = field(default_factory=dict)
    _version: int | None = None
    _calls: int = 0
    #: How often each number of calls and marks came between two steps.
    _kinds_of_step: Counter[int] = field(default_factory=Counter)

    def before_step(self, session: Session, optimizer: object) -> None:
        self._check, every = None, session.settings.checksum_every
        is_whole = every > 0 and self.steps % every == 0
        if not (self._is_due(session) or is_whole) or graphs.open_captures:
            return
        with unseen():
            chosen = selection.choose(session, models.stepped_by(optimizer), self.ordinal, is_whole)
            self._last = {id(tensor): described for described, tensor in chosen}
            self._check = self._begin(session, "step", chosen, is_whole)

    def _is_due(self, session: Session) -> bool:
        sightings, before, self._calls = session.state(Sightings), self._calls, session.journal.event_count()
        follows_nan = sightings.unexplained_step is not None and sightings.unexplained_step < session.steps
        if follows_nan:
            sightings.unexplained_step = None
        # A rare kind of step may be one that brings the replicas together.
        kinds, kind = self._kinds_of_step, self._calls - before
        follows_rare_step = False
        if kind in kinds or len(kinds) < _MOST_KINDS_OF_STEP:
            follows_rare_step = 2 * kinds[kind] <= self.steps and summaries.is_due(4 * kinds[kind])
            kinds[kind] += 1
        # A job may make a new optimizer for each step, or for each parameter.
        schedule = summaries.is_due if len(self._last) <= _FEW_TENSORS else summaries.is_due_for_many
        is_due = (schedule(self.steps) or follows_rare_step) and (self.steps > 0 or summaries.is_due(self.ordinal))
        return is_due or follows_nan

    def inner_step(self, session: Session, optimizer: object) -> None:
        if self._check is not None:
            self._check.inner_settings.append(settings_of(optimizer, session.settings.source))

    def after_step(self, session: Session, optimizer: object) -> None:
        check, self._check, self._version = self._check, None, _first_version(optimizer)
        self.steps += 1
        if check is None or graphs.open_captures:
            return
        self.has_unseen_buffers = any(one.role in _BUFFERS and one.holders == "declared" for one in check.described)
        with unseen():
            tensors = {id(tensor): tensor for tensor in models.stepped_by(optimizer)}
            gradients = {address: _gradient(tensor) for address, tensor in tensors.items()}
            check.head |= {
                "elements": sum(gradient.numel() for gradient in gradients.values() if gradient is not None),
                "settings": _merged(check.inner_settings) or settings_of(optimizer, session.settings.source),
                "filled_at": origins.of(session, optimizer),
            }
            for index, address in enumerate(check.addresses):
                check.had_gradient[index] |= address in tensors and selection.has_gradient(tensors[address])
            wanted = [gradients.get(address) for address in check.addresses]
            summaries.begin(session.fetches, wanted, partial(_write, session, check), check.head["is_whole"])

    def before_broadcast(self, session: Session) -> None:
        self.has_unseen_buffers = False
        with unseen():
            held = models.held()
            buffers = [(one, held[at].tensor) for at, one in self._last.items() if at in held and one.role in _BUFFERS]
            self._only_weights(session, "forward", buffers)

    def at_end(self, session: Session, optimizer: object) -> None:
        """The model may be gone by now, so it covers what the optimizer holds."""
        with unseen():
            chosen = [(self._last[id(one)], one) for one in models.stepped_by(optimizer) if id(one) in self._last]
            self._only_weights(session, "end" if self._version == _first_version(optimizer) else "edited_end", chosen)

    def _only_weights(self, session: Session, when: str, chosen: list[tuple[Described, Any]]) -> None:
        if chosen and self.steps and not graphs.open_captures:
            check = self._begin(session, when, chosen, session.settings.checksum_every > 0)
            check.had_gradient = [False] * len(chosen)
            session.fetches.after_all(partial(_write, session, check, {}))

    def _begin(self, session: Session, when: str, chosen: list[tuple[Described, Any]], is_whole: bool) -> _Check:
        head = {
            "when": when,
            "step": session.steps,
            "optimizer": self.ordinal,
            "number": self.steps,
            "is_whole": is_whole,
        }
        tensors = [tensor for _, tensor in chosen]
        check = _Check(head, [one for one, _ in chosen], [*map(id, tensors)], [*map(selection.has_gradient, tensors)])
        summaries.begin(session.fetches, [plain(tensor) for tensor in tensors], check.weights.update, is_whole)
        return check


def _write(session: Session, check: _Check, gradients: dict[int, Found]) -> None:
    def row(index: int, weights: Found) -> list[object]:
        gradient = gradients[index].summary if index in gradients else [] if check.had_gradient[index] else None
        return [*check.described[index], _size(weights.peak), weights.is_uniform, weights.summary, gradient]

    session.journal.note("check", tensors=[row(*pair) for pair in sorted(check.weights.items())], **check.head)


def _size(peak: float) -> object:
    """A recording holds no element of a tensor, so only its power of two is kept."""
    return {"power_of_two": math.frexp(peak)[1]} if math.isfinite(peak) else "nan" if math.isnan(peak) else "infinite"


def _first_version(optimizer: object) -> int | None:
    groups = objects.attributes(optimizer).get("param_groups")
    tensors = dict.get(groups[0], "params") if type(groups) is list and groups and objects.is_a(groups[0], dict) else 0
    return torch_versions.version_of(tensors[0]) if type(tensors) is list and tensors else None


def _gradient(tensor: Any) -> Any:
    if not selection.has_gradient(tensor):
        return None
    gradient = torch_versions.gradient_of(tensor)
    is_laid_out_alike = torch_versions.placements_of(tensor) == torch_versions.placements_of(gradient)
    return plain(gradient) if is_laid_out_alike else None


def _merged(settings: list[list[tuple[str, str]]]) -> list[tuple[str, str]]:
    """An optimizer that extends another runs the hooks twice."""
    distinct = [own for index, own in enumerate(settings) if own not in settings[:index]]
    return [
        (f"{label} of optimizer {index}" if index else label, value)
        for index, own in enumerate(distinct)
        for label, value in own
    ]


def settings_of(optimizer: object, keeps_values: bool) -> list[tuple[str, str]]:
    groups = models.parameter_groups(optimizer)
    return [
        (f"{name} of group {index}" if len(groups) > 1 else name, value)
        for index, group in enumerate(groups[:_MOST_GROUPS])
        for name, value in group_settings(optimizer, group, keeps_values).items()
    ]


def group_settings(optimizer: object, group: dict[str, Any], keeps_values: bool) -> dict[str, str]:
    """A group also holds what is no setting, such as counts and caches."""
    defaults = {name for name, _ in objects.items(objects.attributes(optimizer).get("defaults")) if type(name) is str}
    found = {}
    for name, value in group.items():
        parts = [_number(part) for part in (value if type(value) in (tuple, list) and name != "params" else [value])]
        if (name in defaults or name == "lr") and parts and None not in parts:
            text = ", ".join(f"{part:.15g}" for part in parts)
            found[name] = text if keeps_values else f"#{identifier(text) % 0x10000:04x}"
    return found


def _number(value: Any) -> float | None:
    kind = type(value)
    if kind is float or kind is int or (kind.__module__, kind.__name__) == ("numpy", "float64"):
        return float(value)
    local = plain(value)
    return float(local.item()) if local is not None and local.is_cpu and local.numel() == 1 else None
