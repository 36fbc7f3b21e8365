"""The command line, run as users run it."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

from tests.support import no_gpu
from tests.support.ranks import PATIENCE_SECONDS, kill_with_children, loopback, wait_until

ROOT = Path(__file__).parents[2]
TRACES = ROOT / "traces"
TRACEDIFF = [sys.executable, "-m", "tracediff"]


def _environment(extra):
    return {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")} | dict(extra)


def tracediff(*arguments, environment=(), quiet=True, **options):
    """`quiet=False` is for a job that prints a traceback of its own."""
    command = [*TRACEDIFF, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=_environment(environment), timeout=PATIENCE_SECONDS, **options
    )
    assert not (quiet and "Traceback" in done.stderr) and "panicked" not in done.stderr, done.stderr
    return done


def as_json(*arguments):
    return json.loads(tracediff(*arguments, "--format", "json").stdout)


def on_terminal(*arguments, **environment):
    reader, writer = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | environment
    process = subprocess.Popen(
        [*TRACEDIFF, *arguments], stdout=writer, stderr=writer, env=environment | {"TERM": "xterm"}
    )
    os.close(writer)
    return process, reader


def read_until(reader, wanted):
    seen = b""
    while wanted not in seen:
        seen += os.read(reader, 1 << 16)
    return seen


def torchrun(ranks, *options):
    port = loopback()["MASTER_PORT"]
    meeting = options if "--nnodes" in options else ("--master-addr", "127.0.0.1", "--master-port", port, *options)
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *meeting, "job.py"]


def forked(ranks):
    """A quicker launcher, for tests that do not depend on torchrun."""
    # With -c its frames are not the user's code, and the last word makes tracediff take it for a launcher.
    source = f"exec(open({str(ROOT / 'tests/support/launcher.py')!r}).read()) #/torchrun"
    return [sys.executable, "-c", source, str(ranks), "job.py"]


class Run:
    """`tracediff run` on `source`, which is saved as job.py."""

    def __init__(self, folder: Path, source, command, *options, environment=(), gpu=False):
        self.folder, self.traces = folder, folder / "traces"
        folder.mkdir(exist_ok=True)
        (folder / "job.py").write_text(source)
        with (folder / "run.log").open("w") as log:
            self.process = subprocess.Popen(
                [*TRACEDIFF, "run", "-o", "traces", *options, "--", *command],
                cwd=folder,
                env=_environment(loopback() | (no_gpu.environment(folder) if gpu else {}) | dict(environment)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self):
        return self.process.wait(PATIENCE_SECONDS)

    def output(self):
        return (self.folder / "run.log").read_text(errors="replace")

    def wait_for(self, text, times=1):
        wait_until(lambda: self.process.poll() is not None or self.output().count(text) >= times)
        assert self.output().count(text) >= times, self.output()

    def close(self):
        if self.process.poll() is None:
            kill_with_children(self.process.pid)
        self.wait()
