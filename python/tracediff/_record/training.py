"""Records a rank's progress: forward passes, backward passes with their graphs, and optimizer steps."""

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tracediff import _core
from tracediff._record import checksums, cuda, guard, lifecycle, models
from tracediff._record.imports import when_imported
from tracediff._record.session import Session


@dataclass
class Training:
    #: Reentrant checkpointing runs backward passes inside backward passes.
    depth: int = 0
    buckets: Counter[models.Replicas] = field(default_factory=Counter)
    nodes_before_forward: int | None = None
    devices_known: bool = False
    replicated_elements: "weakref.WeakKeyDictionary[Any, int]" = field(default_factory=weakref.WeakKeyDictionary)

    def next_bucket(self, replicas: models.Replicas) -> int:
        self.buckets[replicas] += 1
        return self.buckets[replicas] - 1


def install() -> None:
    ddp = torch.nn.parallel.DistributedDataParallel
    guard.wrap(ddp, "_pre_forward", lambda args, _: guard.recording(_before_ddp_forward, args[0]))
    guard.wrap(ddp, "_post_forward", lambda *_: guard.recording(_after_ddp_forward))
    guard.wrap(ddp, "register_comm_hook", lambda *_: guard.recording(lambda session: session.describe(comm_hook=True)))
    guard.wrap(
        torch.nn.DataParallel, "__init__", lambda args, _: lifecycle.for_training() and args[0], _note_data_parallel
    )
    guard.wrap(torch.autograd, "_engine_run_backward", _before_backward, _after_backward)

    def hook_fsdp2(module: Any) -> None:
        guard.wrap(
            module.FSDPState, "_root_pre_forward", lambda args, _: guard.recording(_before_fsdp2_forward, args[0])
        )

    def hook_fsdp1(module: Any) -> None:
        guard.wrap(module, "_root_pre_forward", lambda args, _: guard.recording(_before_fsdp1_forward, args[0]))

    when_imported("torch.distributed.fsdp._fully_shard._fsdp_state", hook_fsdp2)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", hook_fsdp1)

    @guard.never_compiled
    def after_step(optimizer: Any, args: object, kwargs: object) -> None:
        if not guard.is_dynamo_compiling():
            guard.shielded(_after_step, optimizer, sys._getframe(1))

    register_optimizer_step_post_hook(after_step)


def _note_data_parallel(session: Session, wrapper: Any, result: object, error: BaseException | None) -> None:
    session.describe(data_parallel=len(getattr(wrapper, "device_ids", ())) > 1)


def _forward(session: Session) -> None:
    if torch.is_grad_enabled():
        session.journal.mark("forward")


def _before_ddp_forward(session: Session, ddp: Any) -> None:
    models.note_ddp(ddp)
    if ddp.find_unused_parameters:
        session.describe(find_unused_parameters=True)
    _forward(session)
    session.state(Training).nodes_before_forward = (
        torch._C._autograd._get_sequence_nr() if torch.is_grad_enabled() else None
    )


def _after_ddp_forward(session: Session) -> None:
    before = session.state(Training).nodes_before_forward
    if before is not None:
        session.journal.mark("forward_end", max(0, torch._C._autograd._get_sequence_nr() - before))


def _before_fsdp2_forward(session: Session, state: Any) -> None:
    if getattr(state._state_ctx, "iter_forward_root", state) is None and not session.state(Training).depth:
        _forward(session)


def _before_fsdp1_forward(session: Session, state: Any) -> None:
    if state._is_root is not False:
        _forward(session)


def _before_backward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Training | None:
    # `autograd.grad`, which compilers also use while tracing, gives no parameter a gradient.
    session = lifecycle.for_training() if kwargs.get("accumulate_grad") else None
    if session is None:
        return None
    session.profiler.before_backward()
    state: Training = session.state(Training)
    leaves: list[Any] = []
    nodes: list[tuple[str, int]] = []
    with torch._C.DisableTorchFunction():
        if session.settings.detail != "collectives" or not state.devices_known:
            leaves, nodes = _core.walk_graph(
                [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in args[0]]
            )
        reached = [parameter for parameter in map(models.describe, leaves) if parameter.name]
        if not state.devices_known:
            state.devices_known = True
            session.describe(parameter_devices=sorted({str(leaf.device) for leaf in leaves}))
            cuda.describe_visible(session)
    if not state.depth:
        state.buckets.clear()
    replicated = any(parameter.replicas is not None for parameter in reached)
    session.journal.backward([parameter.name for parameter in reached], nodes, replicated, state.depth > 0)
    state.depth += 1
    return state


def _after_backward(session: Session, state: Training, result: object, error: BaseException | None) -> None:
    state.depth -= 1
    # A pass that failed for want of a peer is where the rank was held up, so it stays open.
    if error is None or not _core.is_communication_error(type(error).__name__, str(error)):
        session.journal.mark("backward_end")


def _after_step(optimizer: Any, stepping: FrameType) -> None:
    session = lifecycle.for_training()
    if session is None or _is_nested(stepping):
        return
    known = session.state(Training).replicated_elements
    with torch._C.DisableTorchFunction():
        if not known.get(optimizer):
            known[optimizer] = sum(tensor.numel() for _, tensor in models.replicated_by(optimizer))
    session.journal.mark("step", known[optimizer])
    if session.settings.checksum_every:
        checksums.after_step(session, optimizer)
    session.steps += 1
    session.profiler.after_step()


def _is_nested(stepping: FrameType) -> bool:
    """An optimizer that wraps or extends another runs the hook once for each."""
    frame = stepping.f_back
    for _ in range(8):
        if frame is None or frame.f_code is stepping.f_code:
            return frame is not None
        frame = frame.f_back
    return False
