"""Describes the graph of a backward pass. Walking one takes milliseconds, so one that recurs is recognised instead."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tracediff import _core
from tracediff._record import models, objects, torch_versions
from tracediff._record.session import Session

#: A pass is recognised once this many like it have all had one graph.
_WALKS_BEFORE_TRUST = 8
_PASSES_BETWEEN_CHECKS = 64
_MOST_KINDS_OF_PASS = 256


@dataclass
class _Kind:
    """Passes from one place, at one point of the step, after equally many autograd nodes."""

    graph: _core.Graph
    passes: int = 0
    graph_varies: bool = False
    #: The calls and marks within the last pass.
    events: int | None = None


class Begun(NamedTuple):
    graph: _core.Graph
    kind: _Kind
    was_walked: bool
    event_count: int


class BackwardGraphs:
    def __init__(self) -> None:
        self._kinds: dict[Hashable, _Kind] = {}
        self._nodes = self._step = self._passes_in_step = 0

    def begin(self, session: Session, roots: Any, stack: _core.Stack) -> Begun:
        """For an outermost pass."""
        key = self._key(session, roots, stack)
        kind = self._kinds.get(key)
        must_walk = (
            kind is None
            or kind.graph_varies
            or kind.passes < _WALKS_BEFORE_TRUST
            or kind.passes % _PASSES_BETWEEN_CHECKS == 0
            or session.settings.detail == "full"
        )
        graph = walk(roots)[0] if must_walk or kind is None else kind.graph
        if kind is None:
            if len(self._kinds) == _MOST_KINDS_OF_PASS:
                self._kinds.clear()
            kind = self._kinds[key] = _Kind(graph)
        kind.graph_varies |= graph != kind.graph
        kind.passes += 1
        return Begun(graph, kind, must_walk, session.journal.event_count())

    def end(self, session: Session, roots: Any, begun: Begun) -> None:
        """A pass that communicated otherwise than its like may have been taken for what it is not."""
        kind, events = begun.kind, session.journal.event_count() - begun.event_count
        if events != kind.events and not begun.was_walked and (graph := walk(roots)[0]) != begun.graph:
            kind.graph_varies = True
            session.journal.correct_graph(graph)
        kind.events = events

    def _key(self, session: Session, roots: Any, stack: _core.Stack) -> Hashable:
        before, self._nodes = self._nodes, torch_versions.autograd_node_count()
        self._passes_in_step = self._passes_in_step + 1 if 0 < session.steps == self._step else 0
        self._step = session.steps
        ages = [self._nodes - torch_versions.node_number(node) for node in _nodes_of(roots) if node is not None]
        return stack.id, self._passes_in_step, self._nodes - before, *ages


def walk(roots: Any) -> tuple[_core.Graph, list[Any]]:
    """The graph, and the tensors at its leaves."""
    leaves, nodes = _core.walk_graph(_nodes_of(roots))
    reached = [parameter for parameter in map(models.describe, leaves) if parameter.name]
    models.trained.update(parameter.model for parameter in reached)
    replicated = any(parameter.replicas is not None for parameter in reached)
    return _core.Graph([parameter.name for parameter in reached], nodes, replicated), leaves


def _nodes_of(roots: Any) -> list[Any]:
    return [torch_versions.grad_fn_of(root) if objects.is_a(root, torch.Tensor) else root.node for root in roots]
