"""Notes a loss or a gradient that is not finite, before a reduction can spread it, and the size of the first losses."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tracediff._record import graphs
from tracediff._record.numbers import summaries
from tracediff._record.numbers.fetching import plain, unseen
from tracediff._record.session import Session

_LOSSES_KEPT = 8


@dataclass
class Sightings:
    #: How many backward passes have begun.
    passes: int = 0
    #: How many unbroken runs of passes have had one.
    runs: int = 0
    #: The first step that had one, until the weights have been looked at after it.
    unexplained_step: int | None = None
    #: The pass of the last note. A bad loss explains the gradients, so a pass gets one note.
    noted_pass: int = -2


def check_loss(session: Session, roots: Any) -> None:
    sightings = session.state(Sightings)
    sightings.passes += 1
    if not graphs.open_captures and len(roots) == 1:
        with unseen():
            session.fetches.collect()
            if (loss := plain(roots[0])) is not None and loss.numel() == 1:
                session.fetches.begin(loss, partial(_note_loss, session, session.steps, sightings.passes - 1))


def check_bucket(session: Session, name: str, bucket: Any) -> None:
    """For a bucket of DDP's before it is reduced. `name` is the parameter whose gradient completed it."""
    if not graphs.open_captures:
        with unseen():
            if (values := plain(bucket)) is not None and values.is_floating_point():
                note = partial(_note, session, session.steps, max(0, session.state(Sightings).passes - 1), name)
                session.fetches.begin(torch.stack(values.aminmax()), lambda ends: note(sum(map(abs, ends.tolist()))))


def _note_loss(session: Session, step: int, number: int, loss: Any) -> None:
    size = abs(loss.item())
    if not math.isfinite(size):
        _note(session, step, number, None, size)
    elif number < _LOSSES_KEPT:
        session.journal.note("loss", step=step, backward=number, size=size)


def _note(session: Session, step: int, number: int, parameter: str | None, size: float) -> None:
    sightings = session.state(Sightings)
    if math.isfinite(size) or sightings.noted_pass == number:
        return
    if sightings.noted_pass != number - 1:
        if sightings.unexplained_step is None and summaries.is_due(sightings.runs):
            sightings.unexplained_step = step
        sightings.runs += 1
    sightings.noted_pass = number
    session.journal.note("not_finite", step=step, backward=number, parameter=parameter, is_nan=math.isnan(size))
