"""Knows whether a CUDA graph is being captured. What is captured does not run then, but at each replay."""

import torch

from tracediff._core import Capture

#: The captures that have begun and not ended, the latest last.
open_captures: list[Capture] = []


def current_capture() -> Capture | None:
    """The capture that work issued by this thread goes into. Other threads' streams run on as usual."""
    if not open_captures:
        return None
    device = torch.cuda if torch.cuda.is_initialized() else torch.xpu
    return open_captures[-1] if device.is_current_stream_capturing() else None
