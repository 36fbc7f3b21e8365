"""What a rank knows of its GPUs. Nothing here initialises a driver or waits for a device."""

from typing import Any

import torch

from tracediff._record import errors
from tracediff._record.session import Session


def describe_visible(session: Session) -> None:
    if torch.cuda.is_initialized():
        session.describe(visible_gpus=torch.cuda.device_count())


def describe_gpu(session: Session, device: Any) -> None:
    """`device` is one that this rank communicates on."""
    module = getattr(torch, device.type, None)
    if not hasattr(module, "get_device_properties") or module is None or not module.is_initialized():
        return
    # After an error of its own a device may answer nothing, and that error is still to be recorded.
    with errors.ignoring(RuntimeError, AssertionError):
        index = module.current_device() if device.index is None else device.index
        session.device_queue.use(torch.device(device.type, index))
        uuid = getattr(module.get_device_properties(index), "uuid", "")
        session.describe(gpu={"index": index, "uuid": str(uuid)}, visible_gpus=module.device_count())
