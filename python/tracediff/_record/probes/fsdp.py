"""Records the forward passes of a model that FSDP shards."""

from typing import Any

from tracediff._record import lifecycle, marks, torch_versions, wrapping
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session


def _install(patches: Patches) -> None:
    wrapping.wrap(
        patches, torch_versions.FSDP1_BEFORE_FORWARD, lambda args, _: lifecycle.with_session(_before_fsdp1, args[0])
    )
    wrapping.wrap(
        patches, torch_versions.FSDP2_BEFORE_FORWARD, lambda args, _: lifecycle.with_session(_before_fsdp2, args[0])
    )


def _before_fsdp1(session: Session, state: Any) -> None:
    if torch_versions.fsdp1_begins_a_pass(state):
        marks.mark_forward(session)


def _before_fsdp2(session: Session, state: Any) -> None:
    # Checkpointing runs the forward pass again inside the backward pass.
    if torch_versions.fsdp2_begins_a_pass(state) and not torch_versions.is_in_backward():
        marks.mark_forward(session)


PROBE = Probe(
    "FSDP",
    install=_install,
    changes="Wraps the functions with which FSDP1 and FSDP2 begin a forward pass.",
    noticeable="A traceback through it has one more frame.",
)
