"""`tracediff.record()`."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from tracediff._core import TracediffError
from tracediff._record import boot
from tracediff._record.settings import DEFAULT_JOURNAL_MEGABYTES, DEFAULT_STALL_AFTER, DETAILS, Detail, Settings


@contextlib.contextmanager
def record(
    folder: str | os.PathLike[str],
    *,
    detail: Detail = "autograd",
    stall_after: float = DEFAULT_STALL_AFTER,
    run_id: str | None = None,
    source: bool = True,
    checksum_every: int = 0,
    journal_megabytes: float = DEFAULT_JOURNAL_MEGABYTES,
    user_packages: Iterable[str] = (),
    numbers: bool = False,
    numbers_steps: Iterable[int] = (),
) -> Iterator[None]:
    """Record this rank into `folder` while the block runs. Enter it on every rank.

    The arguments mean what the options of `tracediff run` do. Under `tracediff run`, or inside another `record`, the
    outer recording goes on and this one does nothing. If recording is impossible, it warns once and the block runs.
    """
    if detail not in DETAILS:
        raise TracediffError(f"detail must be one of {', '.join(DETAILS)}, not {detail!r}")
    if stall_after <= 0 or journal_megabytes <= 0 or checksum_every < 0:
        raise TracediffError("stall_after and journal_megabytes must be positive, and checksum_every not negative")
    steps = tuple((step, step) for step in numbers_steps)
    settings = Settings(
        os.path.abspath(folder),
        detail,
        stall_after,
        source,
        run_id or "",
        checksum_every=checksum_every,
        numbers=numbers or bool(steps),
        numbers_steps=steps,
        journal_megabytes=journal_megabytes,
        user_packages=tuple(user_packages),
    )
    if not boot.arm(settings):
        yield
        return
    from tracediff._record import lifecycle

    try:
        yield
    except BaseException as error:
        lifecycle.disarm(error)
        raise
    lifecycle.disarm(None)
