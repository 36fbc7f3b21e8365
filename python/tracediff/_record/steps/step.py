"""Gathers the summaries of one optimizer step."""

import math
import os
from functools import partial
from typing import Any

import torch

from tracediff._record import errors, models, objects, torch_versions
from tracediff._record.numbers import selection, summaries
from tracediff._record.numbers.fetching import plain, unseen
from tracediff._record.numbers.fingerprints import group_settings
from tracediff._record.session import Session
from tracediff._record.steps.file import Entry, NumbersFile, Row
from tracediff._record.steps.forward import Forward, epsilon_of
from tracediff._record.steps.names import Names

_TF32_EPSILON = 2.0**-11
#: Each fits the buffer through which a GPU's results come.
_ROWS_A_COPY = 1 << 14


def user_place(session: Session) -> tuple[str, int] | None:
    """As in a journal, a file within the working folder has a relative path."""
    with errors.ignoring(OSError):
        for frame in session.journal.user_frames(1):
            return frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep), frame.f_lineno
    return None


def _whole(entry: Entry, tensor: Any) -> list[Row]:
    """No row for a tensor that cannot be read."""
    with errors.ignoring(RuntimeError):
        if (local := plain(tensor)) is not None and local.is_floating_point():
            described = entry._replace(
                shape=tuple(local.shape),
                placement=torch_versions.place_in_whole(tensor),
                epsilon=epsilon_of(local.dtype),
            )
            return [Row(described, local.numel(), summaries.of_whole(local))]
    return []


class Step:
    def __init__(self, number: int) -> None:
        self.number, self.names = number, Names()
        self.passes: list[Forward] = []
        self._weights: dict[str, Row] = {}
        self._losses: list[Row] = []
        self._gradients: list[Row] = []
        #: Of each gradient as it was summarised, to tell how often the job has changed it since.
        self._versions: dict[str, tuple[int, int | None]] = {}
        self._edits = 0
        self._is_at_clipping = False
        self._of_optimizers: list[Row] = []
        self._settings: list[dict[str, str]] = []
        self._groups: dict[str, int] = {}

    def open_model(self, wanted: object, with_buffers: bool = True) -> None:
        for name, tensor, is_buffer in self.names.open(wanted):
            flags = ("buffer",) if is_buffer else ("trained",) * torch_versions.requires_grad(tensor)
            if with_buffers or not is_buffer:
                self._weights.update((name, row) for row in _whole(Entry("weights", name, flags=flags), tensor))

    def loss(self, session: Session, roots: Any) -> None:
        if len(roots) == 1 and (value := plain(roots[0])) is not None and value.numel() == 1:
            self._losses.append(Row(Entry("loss", "", at=user_place(session)), 1, summaries.of_rows(value.reshape(1))))

    def gradients(self, session: Session, is_at_clipping: bool) -> None:
        """A later backward pass adds to them. Until they are clipped, the job may still reduce or scale them."""
        if self._is_at_clipping and is_at_clipping:
            return
        at, self._is_at_clipping = (
            self._gradients[0].entry.at if self._gradients else user_place(session),
            is_at_clipping,
        )
        self._gradients, self._versions = [], {}
        for one in models.held().values():
            if (name := self.names.tensors.get(id(one.tensor))) is not None and selection.has_gradient(one.tensor):
                gradient = torch_versions.gradient_of(one.tensor)
                self._gradients += _whole(Entry("gradients", name, at=at), gradient)
                self._versions[name] = id(gradient), torch_versions.version_of(gradient)

    def _stepped(self, optimizer: object) -> list[tuple[str, Any, dict[str, Any]]]:
        pairs = [
            (tensor, group)
            for group in models.parameter_groups(optimizer)
            if type(group.get("params")) is list
            for tensor in group["params"]
        ]
        # A compiled function may call no module that can be seen.
        for tensor, _ in pairs[:1]:
            if id(tensor) not in self.names.tensors:
                self.open_model(tensor, with_buffers=False)
        return [
            (self.names.tensors[id(tensor)], tensor, group)
            for tensor, group in pairs
            if id(tensor) in self.names.tensors
        ]

    def before_optimizer(self, session: Session, optimizer: object) -> None:
        states = {id(tensor): state for tensor, state in objects.items(objects.attributes(optimizer).get("state"))}
        at = user_place(session)
        for name, tensor, _ in self._stepped(optimizer):
            for key, value in objects.items(states.get(id(tensor))):
                if type(key) is str and objects.is_a(value, torch.Tensor):
                    self._of_optimizers += _whole(Entry("optimizer", name, key, at=at), value)

    def given_to_optimizer(self, session: Session, optimizer: object) -> None:
        at = user_place(session)
        for name, tensor, _ in self._stepped(optimizer):
            if selection.has_gradient(tensor):
                gradient = torch_versions.gradient_of(tensor)
                self._of_optimizers += _whole(Entry("clipping", name, at=at), gradient)
                (address, before), now = self._versions.get(name, (0, None)), torch_versions.version_of(gradient)
                edits = now - before if address == id(gradient) and now is not None and before is not None else 1
                self._edits = max(self._edits, edits)

    def note_settings(self, session: Session, optimizer: object) -> None:
        """Those of the innermost optimizer count, and it is the first to finish."""
        indices: dict[int, int] = {}
        for name, _, group in self._stepped(optimizer):
            if name not in self._groups and id(group) not in indices:
                indices[id(group)] = len(self._settings)
                self._settings.append(group_settings(optimizer, group, session.settings.source))
            self._groups.setdefault(name, indices.get(id(group), 0))

    def after_optimizer(self, session: Session, optimizer: object) -> None:
        self.note_settings(session, optimizer)
        at = user_place(session)
        for name, tensor, _ in self._stepped(optimizer):
            for row in _whole(Entry("update", name, group=self._groups[name], at=at), tensor):
                if (before := self._weights.get(name)) is not None and before.entry.shape == row.entry.shape:
                    self._of_optimizers.append(row._replace(summary=row.summary - before.summary))

    def write(self, session: Session, file: NumbersFile, facts: dict[str, object]) -> None:
        # A schedule that splits backward in two reaches the outputs only with `autograd.grad`.
        is_split = not any(one.use.was_trained for one in self.passes)
        passes = [
            one
            for one in self.passes
            if not one.use.has_graph or one.use.was_trained or (is_split and one.use.was_reached)
        ]
        summed: dict[Entry, list[Row]] = {}
        for row in (*(row for one in passes for row in one.rows), *self._losses):
            summed.setdefault(row.entry, []).append(row)
        wholes = [*self._weights.values(), *self._gradients, *self._of_optimizers]
        rows = [*map(_added, summed.values()), *wholes]
        uses_tf32 = any(row.summary.is_cuda for row in wholes[:1]) and torch_versions.uses_tf32(
            any(len(row.entry.shape) > 2 for row in wholes)
        )
        rank, world_size = session.place or (0, 1)
        head = facts | {
            "rank": rank,
            "world_size": world_size,
            "step": self.number,
            "settings": self._settings,
            "gradient_edits": None if self._is_at_clipping else self._edits,
            "drew_from": next((one.drew_from for one in passes if one.drew_from is not None), None),
            "matmul_epsilon": _TF32_EPSILON if uses_tf32 else 0.0,
        }
        batches: dict[object, list[int]] = {}
        for index, row in enumerate(rows):
            batches.setdefault((row.summary.device, len(row.summary), index // _ROWS_A_COPY), []).append(index)
        numbers = torch.full((len(rows), summaries.LENGTH), math.nan, dtype=torch.float32, device="cpu")
        for indices in batches.values():
            stacked = torch.stack([rows[index].summary for index in indices])
            finished = stacked if stacked.shape[1] == summaries.LENGTH else summaries.finish(stacked)
            session.fetches.begin(finished, partial(_store, numbers, indices))
        described = [row._replace(summary=None) for row in rows]

        def save() -> None:
            with unseen():
                file.write(head, described, numbers)

        session.fetches.after_all(save)


def _store(numbers: Any, indices: list[int], arrived: Any) -> None:
    with unseen(), torch.inference_mode(numbers.is_inference()):
        numbers[indices] = arrived


def _added(rows: list[Row]) -> Row:
    """Over the step's micro-batches."""
    if len(rows) == 1:
        return rows[0]
    stacked = torch.stack([row.summary for row in rows])
    summary = torch.cat([torch.linalg.vector_norm(stacked[:, :1], dim=0), stacked[:, 1:].sum(0)])
    return Row(rows[0].entry, sum(row.elements for row in rows), summary)
