"""Takes fingerprints of what an optimizer holds: its weights before a step, and its gradients and settings after."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tracediff._record import graphs, models, origins, torch_versions
from tracediff._record.numbers import digests
from tracediff._record.numbers.digests import Digest
from tracediff._record.numbers.fetching import plain, unseen
from tracediff._record.numbers.finite import Sightings
from tracediff._record.session import Session

#: Of the parameters that the same ranks hold. Together with the size of a sample, it bounds the cost.
_MOST_PARAMETERS = 256
_MOST_GROUPS = 8
_MOST_ORIGINS = 8


class _Parameter(NamedTuple):
    name: str
    #: `declared`, `frozen`, `excluded`, `added` or `plain`, as `Holders` in the journal's format explains.
    kind: str
    #: Stands for the ranks that were declared to hold the same.
    replicas: int


@dataclass
class _Round:
    step: int
    number: int
    parameters: list[_Parameter]
    #: Their places among the optimizer's. A reference would keep them alive if the step raised.
    indices: list[int]
    #: Which of them are DTensors with replicas, whose gradients no collective need have made equal.
    sketched: set[int]
    weights: dict[int, Digest] = field(default_factory=dict)


@dataclass
class Fingerprints:
    """Of one optimizer."""

    ordinal: int
    steps: int = 0
    #: Stands for all its weights before its first step.
    began: int | None = None
    _round: _Round | None = None

    def before_step(self, session: Session, optimizer: object) -> None:
        self._round, sightings = None, session.state(Sightings)
        is_wanted = sightings.unexplained_step is not None and sightings.unexplained_step < session.steps
        # A job may make a new optimizer for each step, or for each parameter.
        is_due = digests.is_due(self.steps) and (self.steps > 0 or digests.is_due(self.ordinal))
        if graphs.open_captures or not (is_wanted or is_due):
            return
        if is_wanted:
            sightings.unexplained_step = None
        with unseen():
            tensors = models.stepped_by(optimizer)
            values = [plain(tensor) if tensor.is_leaf else None for tensor in tensors]
            chosen = _choose({index: tensors[index] for index, value in enumerate(values) if value is not None})
            indices = list(chosen.values())
            layouts = [torch_versions.placements_of(tensors[index]) or () for index in indices]
            sketched = {place for place, layout in enumerate(layouts) if torch_versions.has_replicas(layout)}
            begun = _Round(session.steps, self.steps, list(chosen), indices, sketched)
            digests.begin(session.fetches, [values[index] for index in indices], begun.weights.update, sketched)
            self._round = begun

    def after_step(self, session: Session, optimizer: object) -> None:
        begun, self._round = self._round, None
        self.steps += 1
        if begun is None or graphs.open_captures:
            return
        with unseen():
            tensors = dict(enumerate(models.stepped_by(optimizer)))
            every = {index: _gradient(tensor) for index, tensor in tensors.items()}
            gradients = [every.get(index) for index in begun.indices]
            common = {
                "elements": sum(gradient.numel() for gradient in every.values() if gradient is not None),
                "settings": _settings(optimizer, session.settings.source),
                "filled_at": origins.of(session, optimizer),
                "origins": _origins(session, begun, tensors),
            }
            digests.begin(session.fetches, gradients, partial(self._write, session, begun, common), begun.sketched)

    def _write(self, session: Session, taken: _Round, common: dict[str, Any], gradients: dict[int, Digest]) -> None:
        if taken.number == 0:
            self.began = digests.of_text([digest.hash for _, digest in sorted(taken.weights.items())])
        rows = [
            _row(taken.parameters[index], weights, gradients.get(index))
            for index, weights in sorted(taken.weights.items())
        ]
        place = {"step": taken.step, "optimizer": self.ordinal, "number": taken.number, "began": self.began}
        session.journal.note("fingerprints", parameters=rows, **place, **common)


def _row(parameter: _Parameter, weights: Digest, gradient: Digest | None) -> list[object]:
    is_empty_table = weights.dimensions > 1 and weights.peak == 0
    row = [*parameter, weights.hash, _size(weights.peak), None if gradient is None else gradient.hash, is_empty_table]
    return [*row, [weights.sketch, gradient.sketch]] if weights.sketch and gradient and gradient.sketch else row


def _size(peak: float) -> object:
    """A recording holds no element of a tensor, so only its power of two is kept."""
    return {"power_of_two": math.frexp(peak)[1]} if math.isfinite(peak) else "nan" if math.isnan(peak) else "infinite"


def _gradient(tensor: Any) -> Any:
    if not tensor.is_leaf or tensor.grad is None:
        return None
    is_laid_out_alike = torch_versions.placements_of(tensor) == torch_versions.placements_of(tensor.grad)
    return plain(tensor.grad) if is_laid_out_alike else None


def _choose(tensors: dict[int, Any]) -> dict[_Parameter, int]:
    """In order of name, so that every rank takes the same. Those that share a name cannot be paired."""
    layouts: dict[object, int] = {}
    described = [(_describe(tensor, layouts), index) for index, tensor in tensors.items()]
    counts = Counter(parameter for parameter, _ in described)
    by_holders: dict[object, list[tuple[_Parameter, int]]] = {}
    for parameter, index in sorted(described):
        if counts[parameter] == 1:
            by_holders.setdefault(parameter[1:], []).append((parameter, index))
    return dict(pair for pairs in by_holders.values() for pair in pairs[:: math.ceil(len(pairs) / _MOST_PARAMETERS)])


def _describe(tensor: Any, layouts: dict[object, int]) -> _Parameter:
    name, replicas = models.describe(tensor)
    if (layout := torch_versions.placements_of(tensor)) is not None:
        key = (id(tensor.device_mesh), layout)
        if key not in layouts:
            holders = torch_versions.holders_on_mesh(tensor.device_mesh, layout)
            layouts[key] = 0 if holders is None else digests.of_text(holders)
        return _Parameter(name, "declared" if layouts[key] else "excluded", layouts[key])
    if replicas is None:
        return _Parameter(name, "plain", 0)
    if replicas.ignores(name) or not replicas.members:
        return _Parameter(name, "excluded", 0)
    kind = "added" if not replicas.knows(name) else "frozen" if name in replicas.frozen else "declared"
    return _Parameter(name, kind, replicas.members)


def _origins(session: Session, taken: _Round, tensors: dict[int, Any]) -> list[tuple[str, origins.Place | None]]:
    """Of the first parameters that DDP may not know."""
    pairs = zip(taken.parameters, taken.indices, strict=True)
    outside = [(name, tensors.get(index)) for (name, kind, _), index in pairs if kind in ("added", "plain")]
    return [(name, origins.of(session, tensor, name.rpartition(".")[2])) for name, tensor in outside[:_MOST_ORIGINS]]


def _settings(optimizer: object, keeps_values: bool) -> list[tuple[str, str]]:
    groups, found = models.parameter_groups(optimizer), []
    for index, group in enumerate(groups[:_MOST_GROUPS]):
        for name, value in group.items():
            parts = value if type(value) is tuple else (value,)
            if type(name) is str and all(_is_number(type(part)) for part in parts):
                text = ", ".join(f"{float(part):.15g}" for part in parts)
                label = f"{name} of group {index}" if len(groups) > 1 else name
                found.append((label, text if keeps_values else f"#{digests.of_text(text) % 0x10000:04x}"))
    return found


def _is_number(kind: type) -> bool:
    return kind is float or kind is int or (kind.__module__, kind.__name__) == ("numpy", "float64")
