"""Records each wait for a collective."""

import ctypes

from tracediff._core import TimedWait
from tracediff._record import torch_versions, wrapping
from tracediff._record.patches import Patches, Probe

#: Makes any callable a method, as pybind11 does with its own.
_as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", ctypes.pythonapi))


def _install(patches: Patches) -> None:
    wrapping.replace(patches, torch_versions.WORK_WAIT, lambda original: _as_method(TimedWait(original)))


PROBE = Probe(
    "waits",
    install=_install,
    changes="Wraps `Work.wait`.",
)
