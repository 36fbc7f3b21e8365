"""Notices libraries that communicate without `torch.distributed`. A rank that waits in one has no pending call."""

import sys

from tracediff._core import Journal
from tracediff._record import objects

#: Each module that communicates, and its name in a report.
_LIBRARIES = {
    "vllm.distributed.device_communicators.pynccl": "vLLM",
    "vllm.distributed.device_communicators.custom_all_reduce": "vLLM",
    "sglang.srt.distributed.device_communicators.pynccl": "SGLang",
    "sglang.srt.distributed.device_communicators.custom_all_reduce": "SGLang",
    "flashinfer.comm": "FlashInfer",
    "deep_ep": "DeepEP",
    "pplx_kernels": "pplx-kernels",
    "mscclpp": "MSCCL++",
    "nvshmem.core": "NVSHMEM",
    "nccl.core": "nccl4py",
    "cupy_backends.cuda.libs.nccl": "CuPy's NCCL",
    "horovod.torch": "Horovod",
    "mpi4py.MPI": "mpi4py",
}
#: This one is loaded by many jobs that never use it, so it counts only once it has made its communicators.
_USERBUFFERS = ("transformer_engine.pytorch.module.base", "_ub_communicators")


class OtherLibraries:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._noted: frozenset[str] = frozenset()

    def look(self) -> None:
        self.note(*(name for module, name in _LIBRARIES.items() if module in sys.modules))
        if objects.attributes(sys.modules.get(_USERBUFFERS[0])).get(_USERBUFFERS[1]) is not None:
            self.note("Transformer Engine")

    def note(self, *names: str) -> None:
        if not self._noted.issuperset(names):
            self._noted = self._noted.union(names)
            self._journal.note("setup", values={"other_libraries": sorted(self._noted)})
