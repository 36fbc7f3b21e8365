"""Reads small tensors without waiting for their device, and without harm to the job."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tracediff._record import errors, graphs, torch_versions

#: A host may run far ahead of its GPU. What it asks for beyond this is left out.
_MOST_PENDING = 1024
_RING_BYTES, _ALIGNMENT = 4 << 20, 16
_SECONDS_AT_EXIT = 0.25
_DEVICES = ("cpu", "cuda", "xpu")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """No mode, subclass or autocast sees the ops within. If the device fails, the job must find that out itself."""
    with (
        torch_versions.without_torch_function(),
        torch_versions.without_torch_dispatch(),
        torch_versions.without_autocast(),
        errors.ignoring(RuntimeError),
    ):
        yield


def plain(tensor: Any) -> Any:
    """The numbers that a tensor holds on this rank, or None if they cannot safely be read."""
    local = torch_versions.local_tensor(tensor)
    if type(local) is not torch.Tensor and type(local) is not torch.nn.Parameter:
        return None
    is_readable = local.device.type in _DEVICES and local.layout is torch.strided and not local.is_nested
    if not is_readable or not local.numel():
        return None
    # Few ops take a float of one byte, so its bits stand for it.
    if local.is_floating_point() and local.element_size() == 1:
        return local.detach().view(torch.uint8)
    return local.detach() if local.dtype in _DTYPES else None


class _Pending(NamedTuple):
    then: Callable[[Any], None]
    copy: Any = None
    #: The event that follows the copy on its GPU.
    copied: Any = None
    #: How many bytes of the ring it holds.
    size: int = 0


class Fetches:
    """Tensors on their way to the host. They are handed over in the order in which they were asked for."""

    def __init__(self) -> None:
        self._pending: deque[_Pending] = deque()
        self._ring: Any = None
        #: How many bytes of the ring have ever been taken, and given back.
        self._taken = self._released = 0
        self._collecting = threading.Lock()

    def prepare(self) -> None:
        """To pin memory may wait for the GPU, so it is done once, and at best before any collective is queued."""
        if self._ring is None and not graphs.open_captures:
            with torch.inference_mode(False):
                self._ring = torch.empty(_RING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)

    def begin(self, tensor: Any, then: Callable[[Any], None]) -> None:
        if tensor.is_cpu and not self._pending:
            then(tensor)
        elif len(self._pending) >= _MOST_PENDING:
            pass
        elif tensor.is_cpu:
            self._pending.append(_Pending(then, tensor.clone()))
        else:
            self._begin_copy(tensor, then)

    def _begin_copy(self, tensor: Any, then: Callable[[Any], None]) -> None:
        self.prepare()
        start = self._taken % _RING_BYTES
        size = math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        if start + size > _RING_BYTES:
            start, size = 0, size + _RING_BYTES - start
        if self._taken + size - self._released <= _RING_BYTES:
            # First, since the garbage collector may begin another copy at any point.
            self._taken += size
            copy = self._ring[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            copy.copy_(tensor, non_blocking=True)
            copied = getattr(torch, tensor.device.type).current_stream(tensor.device).record_event()
            self._pending.append(_Pending(then, copy, copied, size))

    def after_all(self, then: Callable[[], None]) -> None:
        if not self._pending:
            then()
        elif len(self._pending) < _MOST_PENDING:
            self._pending.append(_Pending(lambda _: then()))

    def collect_at_exit(self) -> None:
        """An idle GPU answers at once. One that does not is not waited for."""
        deadline = time.monotonic() + _SECONDS_AT_EXIT
        self.collect()
        while self._pending and time.monotonic() < deadline:
            time.sleep(0.001)
            self.collect()

    def collect(self) -> None:
        """The watchdog calls this too."""
        if not self._pending or not self._collecting.acquire(blocking=False):
            return
        try:
            # Even asking after an event would spoil a capture.
            while self._pending and not graphs.open_captures:
                first = self._pending[0]
                if first.copied is not None and not first.copied.query():
                    return
                try:
                    first.then(first.copy)
                finally:
                    self._released += self._pending.popleft().size
        finally:
            self._collecting.release()
