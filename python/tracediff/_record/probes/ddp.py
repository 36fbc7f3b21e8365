"""Records the models that DDP and DataParallel wrap, and DDP's forward passes."""

import threading
from typing import Any

import torch

from tracediff._record import layouts, lifecycle, marks, models, objects, torch_versions, wrapping
from tracediff._record.numbers.optimizers import Optimizers
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session


class _Forward(threading.local):
    nodes_before: int | None = None


def _install(patches: Patches) -> None:
    wrapping.wrap(patches, torch_versions.DDP_INIT, lambda args, _: args[0], _after_init)
    wrapping.wrap(
        patches, torch_versions.DDP_BEFORE_FORWARD, lambda args, _: lifecycle.with_session(_before_forward, args[0])
    )
    wrapping.wrap(patches, torch_versions.DDP_AFTER_FORWARD, lambda *_: lifecycle.with_session(_after_forward))
    wrapping.wrap(patches, torch_versions.DDP_COMM_HOOK, lambda *_: lifecycle.with_session(_note_comm_hook))
    wrapping.wrap(
        patches,
        torch_versions.DATA_PARALLEL_INIT,
        lambda args, _: lifecycle.for_training() and args[0],
        _note_data_parallel,
    )


def _after_init(session: Session, ddp: Any, result: object, error: BaseException | None) -> None:
    if error is None:
        layouts.describe(session, models.note_new_ddp(ddp))


def _note_comm_hook(session: Session) -> None:
    session.describe(comm_hook=True)


def _note_data_parallel(session: Session, wrapper: Any, result: object, error: BaseException | None) -> None:
    session.describe(data_parallel=len(objects.attributes(wrapper).get("device_ids", ())) > 1)


def _before_forward(session: Session, ddp: Any) -> None:
    replicas = models.note_ddp(ddp)
    if objects.attributes(ddp).get("find_unused_parameters") is True:
        session.describe(find_unused_parameters=True)
    session.state(Optimizers).check_buffers(session)
    marks.mark_forward(session)
    session.state(_Forward).nodes_before = None
    if torch.is_grad_enabled():
        session.journal.restart_buckets(id(replicas))
        session.state(_Forward).nodes_before = torch_versions.autograd_node_count()


def _after_forward(session: Session) -> None:
    before = session.state(_Forward).nodes_before
    if before is not None:
        marks.mark(session, "forward_end", max(0, torch_versions.autograd_node_count() - before))


PROBE = Probe(
    "DDP",
    install=_install,
    changes="Wraps the constructors of DDP and `DataParallel`, `register_comm_hook`, and DDP's methods before and"
    " after a forward pass.",
    noticeable="A traceback through it has one more frame.",
)
