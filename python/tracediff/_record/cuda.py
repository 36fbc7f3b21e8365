"""What a rank knows of its GPUs. Nothing here initialises CUDA or waits for a device."""

from typing import TYPE_CHECKING, Any

import torch

from tracediff._record import guard

if TYPE_CHECKING:
    from tracediff._record.session import Session

_captures = 0
_has_captured = False


def install() -> None:
    def count_capture(change: int) -> None:
        global _captures, _has_captured
        _captures, _has_captured = max(0, _captures + change), True

    graph = torch.cuda.CUDAGraph
    guard.wrap(graph, "replay", lambda *_: guard.recording(lambda session: session.journal.mark("replay")))
    guard.wrap(graph, "capture_begin", lambda *_: count_capture(+1))
    guard.wrap(graph, "capture_end", lambda *_: True, lambda *_: count_capture(-1))


def is_capturing() -> bool:
    return _captures > 0


def has_captured() -> bool:
    return _has_captured


def describe_visible(session: "Session") -> None:
    if torch.cuda.is_initialized():
        session.describe(visible_gpus=torch.cuda.device_count())


def describe_gpu(session: "Session", device: Any) -> None:
    """`device` holds a tensor that this rank communicates."""
    if device.type == "cuda" and torch.cuda.is_initialized():
        index = torch.cuda.current_device() if device.index is None else device.index
        uuid = getattr(torch.cuda.get_device_properties(index), "uuid", "")
        session.describe(gpu={"index": index, "uuid": str(uuid)})
        describe_visible(session)
