"""Summarises what the modules of one outermost call read and give."""

import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tracediff._record import objects, torch_versions
from tracediff._record.numbers import summaries
from tracediff._record.numbers.fetching import plain
from tracediff._record.steps.file import Entry, Row

#: A smaller tensor is a loss or a count, whose mean over ranks says nothing.
_FEWEST_ELEMENTS = 4
_MOST_PARTS = 16


class Call(NamedTuple):
    name: str
    #: Tells apart the calls of a module that is used more than once.
    suffix: str
    flags: tuple[str, ...]
    at: tuple[str, int] | None


@dataclass
class Use:
    """Whether a backward pass came through. An evaluation, or a run to find shapes, is no part of the step."""

    #: Says whether the pass that is running gives parameters their gradients.
    is_training: Callable[[], bool]
    has_graph: bool = False
    was_reached: bool = False
    was_trained: bool = False

    def note(self, gradients: object) -> None:
        self.was_reached, self.was_trained = True, self.was_trained or self.is_training()


def tensors_in(value: object) -> list[tuple[object, Any]]:
    """Each with its position or key."""
    if objects.is_a(value, torch.Tensor):
        return [(0, value)]
    is_tuple, is_list = objects.is_a(value, tuple), type(value) is list
    parts = enumerate(tuple.__iter__(value)) if is_tuple else enumerate(value) if is_list else objects.items(value)  # type: ignore[arg-type]
    return [(key, part) for key, part in parts if type(key) in (int, str) and objects.is_a(part, torch.Tensor)][
        :_MOST_PARTS
    ]


def epsilon_of(dtype: Any) -> float:
    return float(torch.finfo(dtype).eps / 2) if dtype.is_floating_point else 0.0


def random_state() -> int:
    return zlib.crc32(torch_versions.random_state())


class Forward:
    def __init__(self, is_training: Callable[[], bool]) -> None:
        self.rows: list[Row] = []
        self.use = Use(is_training)
        #: The state from which it first drew random numbers.
        self.drew_from: int | None = None
        self._state = random_state()
        self._calls: Counter[str] = Counter()
        self._has_seen_leaf = False
        #: One module's output is usually the next one's input.
        self._known: dict[object, Any] = {}
        #: Results of collectives that are yet to finish, each with its place among the rows.
        self._unfinished: list[tuple[int, Entry, Any]] = []

    def enter(self, module: object, name: str, at: tuple[str, int] | None, args: object, kwargs: object) -> Call:
        is_outermost, is_leaf = not self._calls, not torch_versions.children_of(module)
        self._calls[name] += 1
        flags = ("leaf",) * is_leaf + ("eval",) * (objects.attributes(module).get("training") is False)
        call = Call(name, f" #{self._calls[name]}" if self._calls[name] > 1 else "", flags, at)
        has_input = False
        for key, tensor in (*tensors_in(args), *tensors_in(kwargs)):
            if not torch_versions.dtype_of(tensor).is_floating_point:
                is_data = is_outermost or is_leaf
            else:
                is_data = not torch_versions.requires_grad(tensor) and (
                    is_outermost or (is_leaf and not self._has_seen_leaf)
                )
                if not is_data and not has_input:
                    has_input = self._add(call, "forward", "input", tensor)
            if is_data:
                self._add(call, "inputs", f"argument {key}", tensor)
        self._has_seen_leaf |= is_leaf
        return call

    def leave(self, call: Call, result: object) -> None:
        floats = (tensor for _, tensor in tensors_in(result) if torch_versions.dtype_of(tensor).is_floating_point)
        any(self._add(call, "forward", "output", tensor) for tensor in floats)

    def finish(self, result: object) -> None:
        self._collect()
        self._unfinished.clear()
        self._known.clear()
        for _, tensor in tensors_in(result):
            if (node := torch_versions.grad_fn_of(tensor)) is not None:
                self.use.has_graph = True
                node.register_prehook(self.use.note)

    def _add(self, call: Call, stage: str, part: str, tensor: Any) -> bool:
        self._collect()
        if torch_versions.shape_of(tensor).numel() < _FEWEST_ELEMENTS:
            return False
        before, self._state = self._state, random_state()
        if before != self._state and self.drew_from is None:
            self.drew_from = before
        flags = call.flags + ("draws",) * (before != self._state)
        entry = Entry(stage, call.name, part + call.suffix, flags=flags, at=call.at)
        if (value := torch_versions.without_pending_collective(tensor)) is None:
            self._unfinished.append((len(self.rows), entry, tensor))
        elif (row := self._row(entry, tensor, value)) is not None:
            self.rows.append(row)
        return True

    def _collect(self) -> None:
        """To wait for a collective would change when the job does."""
        for place, entry, tensor in reversed(self._unfinished[:]):
            if (value := torch_versions.without_pending_collective(tensor)) is not None:
                self._unfinished = [one for one in self._unfinished if one[2] is not tensor or one[1] is not entry]
                self.rows[place:place] = filter(None, [self._row(entry, tensor, value)])

    def _row(self, entry: Entry, tensor: Any, value: Any) -> Row | None:
        if (local := plain(value)) is None:
            return None
        node = torch_versions.grad_fn_of(tensor)
        key = node and (
            torch_versions.node_number(node),
            local.data_ptr(),
            local.shape,
            torch_versions.version_of(tensor),
        )
        if key is None or (summary := self._known.get(key)) is None:
            # Integers are labels, which must not be added up as they are.
            numbers = local if local.is_floating_point() else (local.reshape(-1, 1).double() * 12.9898 + 1).sin()
            summary = self._known[key] = summaries.of_rows(numbers)
        width = local.shape[-1] if local.is_floating_point() and local.dim() else 1
        return Row(entry._replace(shape=(width,), epsilon=epsilon_of(local.dtype)), local.numel(), summary)
