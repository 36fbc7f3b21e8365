import contextlib
import signal

import pytest

from tests.support.cli import Run
from tests.support.ranks import Ranks


def pytest_sessionstart():
    # A job inherits what nohup, or a shell's background job, ignores.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"ranks", "run"} & set(item.fixturenames):
            item.add_marker("job")


def _starter(kind, folder):
    with contextlib.ExitStack() as stack:
        started = []

        def start(*arguments, **options):
            started.append(kind(folder / f"{kind.__name__.lower()}{len(started)}", *arguments, **options))
            return stack.enter_context(contextlib.closing(started[-1]))

        yield start


@pytest.fixture
def ranks(tmp_path):
    """Starts `Ranks`, and leaves none behind."""
    yield from _starter(Ranks, tmp_path)


@pytest.fixture
def run(tmp_path):
    """Starts a `Run`, and leaves none behind."""
    yield from _starter(Run, tmp_path)
