"""Keeps the dumps and the log that this torch's NCCL backend writes at a timeout: python -m tests.inputs.record_nccl"""

import os
import pickle
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.support import no_gpu
from tests.support.cli import torchrun
from tests.support.ranks import loopback

BODY = """
for step in range(6):
    if (rank, step) == (1, 3):
        time.sleep(1e6)
    dist.all_reduce(y)
y.item()
time.sleep(1e6)
"""


def main(folder):
    def anonymous(value):
        if isinstance(value, str):
            value = re.sub(r"/[^\s\"(]*/(site-packages|lib/python)", r"/env/\1", value.replace(str(folder), "/job"))
            return re.sub(rf"\b{socket.gethostname()}\b", "node0", re.sub(r"/[^\s\"(]*/bin/python", "python", value))
        if isinstance(value, dict):
            return {key: anonymous(item) for key, item in value.items()}
        return type(value)(map(anonymous, value)) if isinstance(value, (list, tuple)) else value

    (folder / "job.py").write_text(no_gpu.gpu_program(BODY, options="timeout=datetime.timedelta(seconds=10)"))
    environment = os.environ | loopback() | no_gpu.environment(folder)
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    log = subprocess.run(torchrun(3), **options).stdout
    kept = Path(__file__).with_name("nccl") / f"torch-{'.'.join(torch.__version__.split('.')[:2])}"
    (kept / "dumps").mkdir(parents=True, exist_ok=True)
    (kept / "job.log").write_text(anonymous(log))
    for path in folder.glob("dump_*"):
        (kept / "dumps" / path.name).write_bytes(pickle.dumps(anonymous(pickle.loads(path.read_bytes())), 2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
