"""Notes a loss or a gradient that is not finite, before a reduction can spread it."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tracediff._record import graphs
from tracediff._record.numbers.fetching import plain, unseen
from tracediff._record.session import Session

#: A job may have such values in every step and cope, so they are noted only this often, and then once in so many steps.
_NOTED_AT_FIRST, _STEPS_A_NOTE = 64, 100


@dataclass
class Sightings:
    count: int = 0
    #: The first step that had one, until the weights have been looked at after it.
    unexplained_step: int | None = None
    #: The step of the last note, and whether it was of the loss. A bad loss explains the gradients.
    last: tuple[int, bool] | None = None


def check_loss(session: Session, roots: Any) -> None:
    if not graphs.open_captures and len(roots) == 1:
        with unseen():
            session.fetches.collect()
            if (loss := plain(roots[0])) is not None and loss.numel() == 1:
                session.fetches.begin(loss, partial(_note, session, session.steps, None))


def check_bucket(session: Session, name: str, bucket: Any) -> None:
    """For a bucket of DDP's before it is reduced. `name` is the parameter whose gradient completed it."""
    if not graphs.open_captures:
        with unseen():
            if (values := plain(bucket)) is not None and values.is_floating_point():
                session.fetches.begin(torch.stack(values.aminmax()), partial(_note, session, session.steps, name))


def _note(session: Session, step: int, parameter: str | None, tensor: Any) -> None:
    value, sightings = max(map(abs, tensor.reshape(-1).tolist())), session.state(Sightings)
    if math.isfinite(value) or sightings.last in ((step, True), (step, parameter is None)):
        return
    if sightings.count < _NOTED_AT_FIRST + step // _STEPS_A_NOTE:
        sightings.count += 1
        sightings.last = (step, parameter is None)
        if sightings.unexplained_step is None:
            sightings.unexplained_step = step
        session.journal.note("not_finite", step=step, parameter=parameter, is_nan=math.isnan(value))
