"""Runs the torch profiler, and gives way to a profiler of the user's."""

import functools
import os

from tracediff._record import guard, lifecycle, profiler, torch_versions, wrapping
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session


def _install(patches: Patches) -> None:
    _watch_forks()
    for target in torch_versions.PROFILER_STARTS:
        wrapping.wrap(patches, target, _give_way)


def _start(session: Session, patches: Patches) -> None:
    if session.settings.detail != "collectives":
        # Kineto otherwise prints two lines for each window.
        session.profiler.enable(functools.partial(patches.set_default_variable, "KINETO_LOG_LEVEL", "6"))
        patches.on_removal(session.profiler.close)


def _give_way(args: object, kwargs: object) -> None:
    profiler.give_way(None if lifecycle.current is None else lifecycle.current.profiler)


@functools.cache
def _watch_forks() -> None:
    def before() -> None:
        guard.shielded(profiler.hold_for_fork, None if lifecycle.current is None else lifecycle.current.profiler)

    os.register_at_fork(before=before, after_in_parent=profiler.release, after_in_child=profiler.renew_lock)


PROBE = Probe(
    "profiler",
    install=_install,
    start=_start,
    changes="Runs the torch profiler, and wraps the functions that start one. Once you start your own, this one stays "
    "off. It stops before a fork, by a handler that Python cannot remove.",
    noticeable="`KINETO_LOG_LEVEL` is set, unless you have set it.",
    versions="torch 2.7.1 and later. Not with `--detail collectives`",
)
