"""Real ranks under `tracediff.record()`, forked from a server that has already imported torch."""

import contextlib
import multiprocessing
import os
import runpy
import socket
import time
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil

import tracediff
from tests.support import no_gpu

STALL_SECONDS = 1.0
PATIENCE_SECONDS = 120
POLL_SECONDS = 0.05
WANTS_TO_RUN = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)

_TORCH = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", __name__]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([*_TORCH, "accelerate", "pytorch_lightning", "transformers.trainer"])
# Those libraries ask for a GPU as they are imported, after which a process cannot fork and use one.
_gpu_server = forkserver.ForkServer()
_gpu_server.set_forkserver_preload(_TORCH)


@contextlib.contextmanager
def _forking_with_stand_in():
    with mock.patch.object(forkserver, "connect_to_new_process", _gpu_server.connect_to_new_process):
        with mock.patch.dict(os.environ, no_gpu.libraries()):
            _gpu_server.ensure_running()
        yield


def free_port():
    """It is left in TIME_WAIT, so the kernel gives it to no other job while a launcher is still starting."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def loopback():
    """The environment that keeps a job on this machine's CPUs."""
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": interface,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }


def wait_until(condition, describe=str):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{describe()}"
        time.sleep(POLL_SECONDS)
    return result


def kill_with_children(pid):
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                member.kill()


def _be_rank(folder, environment, options):
    import torch

    os.chdir(folder)
    os.environ.update(environment)
    torch.set_num_threads(1)
    log = os.open(f"rank{environment['RANK']}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    with contextlib.nullcontext() if options is None else tracediff.record(**options):
        namespace = runpy.run_path("job.py", run_name="__main__")
    del namespace


class Ranks:
    """One start of `source`. With `record=None` there is no tracediff in it. With `gpu` it has the stand-in."""

    def __init__(self, folder: Path, source, world=3, record=(), environment=(), gpu=False):
        self.folder, self.traces = folder, folder / "traces"
        folder.mkdir(exist_ok=True)
        (folder / "job.py").write_text(source)
        options = None if record is None else {"folder": "traces", "stall_after": STALL_SECONDS, **dict(record)}
        shared = loopback() | {"WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world)} | dict(environment)
        shared |= no_gpu.environment(folder) if gpu else {}
        places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)]
        self.processes = [_context.Process(target=_be_rank, args=(folder, place, options)) for place in places]
        with _forking_with_stand_in() if gpu else contextlib.nullcontext():
            for process in self.processes:
                process.start()

    def join(self):
        """The ranks' exit statuses."""
        wait_until(lambda: not self._alive(), self.logs)
        return [process.exitcode for process in self.processes]

    def succeed(self):
        assert set(self.join()) == {0}, self.logs()
        return self

    def report(self):
        """The report once every rank has ended, or those left have slept through a stall."""
        # Counted in polls and not by the clock, which runs on while a loaded machine stands still.
        idle_polls, used = 0, 0.0

        def settled():
            nonlocal idle_polls, used
            alive = self._alive()
            with contextlib.suppress(psutil.Error):
                processes = [psutil.Process(process.pid) for process in alive]
                total = sum(sum(process.cpu_times()[:2]) for process in processes)
                idle_polls += all(process.status() not in WANTS_TO_RUN for process in processes)
                # The recorder's own threads wake now and then.
                if abs(total - used) > 0.15 * len(alive):
                    idle_polls, used = 0, total
            return not alive or idle_polls * POLL_SECONDS > 3 * STALL_SECONDS

        def final():
            if settled():
                ended = not self._alive()
                with contextlib.suppress(tracediff.TracediffError):
                    report = tracediff.analyze(self.traces)
                    return (ended or report.status == "faulty") and report
            return None

        return wait_until(final, lambda: f"{self.logs()}\n{tracediff.analyze(self.traces)}")

    def logs(self):
        return "\n".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("rank*.log")))

    def line_of(self, text):
        (number,) = (n for n, line in enumerate((self.folder / "job.py").read_text().splitlines(), 1) if text in line)
        return number

    def close(self):
        for process in self._alive():
            kill_with_children(process.pid)
        self.join()

    def _alive(self):
        return [process for process in self.processes if process.is_alive()]
