"""The source of test jobs."""

import textwrap

from tracediff._manual.pages import PREAMBLE

INIT = 'dist.init_process_group("gloo")\n'


def program(body, init=True):
    """A job that has the manual's preamble: torch, dist, nn, DDP, rank, world, x, Net and sgd."""
    return PREAMBLE + "\n\n" + INIT * init + textwrap.dedent(body).strip("\n") + "\n"
