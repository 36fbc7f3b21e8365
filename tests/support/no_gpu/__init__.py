"""Runs torch's own CUDA and NCCL code on a machine that has no GPU. README.md says what is real."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import program

_HERE = Path(__file__).parent
_SITE = Path(importlib.util.find_spec("torch").origin).parents[1]
_HEADERS = ("torch", "nvidia/cu13", "nvidia/nccl", "triton/backends/nvidia")
_CACHE = Path(sys.prefix, "no_gpu")

needs_stand_in = pytest.mark.skipif(
    not (shutil.which("g++") and all((_SITE / folder / "include").exists() for folder in _HEADERS)),
    reason="the stand-in needs g++ and a build of torch for CUDA 13",
)


def _built(sources, *flags):
    inputs = [_HERE / "device.h", *(_HERE / name for name in sources), _SITE / "torch/version.py"]
    library = _CACHE / f"{hashlib.sha256(b''.join(path.read_bytes() for path in inputs)).hexdigest()[:16]}.so"
    _CACHE.mkdir(exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            command = ["g++", "-std=c++20", "-shared", "-fPIC", "-pthread", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
            command += [f"-isystem{_SITE / folder}/include" for folder in _HEADERS]
            subprocess.run([*command, *sources, "-o", library.with_suffix(".part"), *flags], cwd=_HERE, check=True)
            library.with_suffix(".part").rename(library)
    return str(library)


@functools.cache
def libraries():
    """The variables that load the stand-in into a new process."""
    return {
        "LD_PRELOAD": _built(["cuda.cc", "nccl.cc"], "-Wl,-soname,libcuda.so.1", "-ldl"),
        "NO_GPU_KERNELS": _built(["kernels.cc"], f"-L{_SITE}/torch/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu"),
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
    }


def environment(folder):
    """For the processes of one job, which meet in `folder`."""
    os.makedirs(folder / "nccl", exist_ok=True)
    return libraries() | {"NO_GPU_FOLDER": str(folder / "nccl"), "TORCH_FR_DUMP_TEMP_FILE": str(folder / "dump_")}


def gpu_program(body, backend="nccl", before_init="", device="rank", options=""):
    """Besides the usual preamble, `y` is a tensor on the rank's GPU, and `gpu` has the stand-in's own functions."""
    start = f"""
import ctypes, datetime
gpu, device = ctypes.CDLL(None), torch.device("cuda", {device})
torch.cuda.set_device(device)
{before_init}
dist.init_process_group({backend!r}, device_id=device, {options})
y = torch.ones(1, device=device)
"""
    return program(start, init=False) + program(body, init=False).partition("lr=0.01)\n")[2]
