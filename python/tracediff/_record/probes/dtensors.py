"""Takes fingerprints of the activations that a model declares to be the same on several ranks."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tracediff._record import graphs, lifecycle, torch_versions, wrapping
from tracediff._record.facts import identifier
from tracediff._record.numbers import summaries
from tracediff._record.numbers.fetching import plain, unseen
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session

#: How many frames may lie between a module's call and its declaration.
_REACH = 16


@dataclass
class _Declarations:
    count_at: Counter[tuple[int, int]] = field(default_factory=Counter)


def _install(patches: Patches) -> None:
    wrapping.wrap_static(
        patches, torch_versions.DTENSOR_FROM_LOCAL, lambda args, _: lifecycle.with_session(_declare, *args[1:5])
    )


def _declare(session: Session, tensor: Any, mesh: Any, placements: Any, is_broadcast: object) -> None:
    if is_broadcast or not torch_versions.has_replicas(placements) or (at := session.journal.user_line()) is None:
        return
    counts = session.state(_Declarations).count_at
    number = counts[at]
    counts[at] += 1
    # Outside a model, such a tensor is often one that a checkpoint has yet to fill.
    if graphs.open_captures or not summaries.is_due(number) or not _is_in_module():
        return
    with unseen():
        if (local := plain(tensor)) is None or (holders := torch_versions.holders_on_mesh(mesh, placements)) is None:
            return
        place = {"at": at, "number": number, "step": session.steps, "replicas": identifier(holders)}

        def write(found: dict[int, summaries.Found]) -> None:
            if found:
                session.journal.note("replicated", summary=found[0].summary, **place)

        session.fetches.collect()
        summaries.begin(session.fetches, [local], write)


def _is_in_module() -> bool:
    frame = sys._getframe()
    for _ in range(_REACH):
        if frame.f_code is torch_versions.MODULE_CALL_CODE or frame.f_back is None:
            break
        frame = frame.f_back
    return frame.f_code is torch_versions.MODULE_CALL_CODE and not torch_versions.is_in_backward()


PROBE = Probe(
    "DTensors",
    install=_install,
    changes="Wraps the function behind `DTensor.from_local`.",
    noticeable="A few small ops of its own run at some calls.",
)
