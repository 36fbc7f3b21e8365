"""`tracediff.collective()`."""

import contextlib
import importlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def collective(name: str, group: object = None, tensor: object = None) -> Iterator[None]:
    """Record the block as one collective, for a library that communicates without `torch.distributed`.

    `name` is that of one of torch's collectives, such as `all_reduce`, or one of your own. `group` is a process group,
    a list of ranks, or None for all ranks. The shape and the dtype of `tensor` are recorded. The collective counts as
    finished when the block ends, unless the tensor is on a GPU. When nothing records, this does nothing.
    """
    if "tracediff._record.lifecycle" not in sys.modules or sys.modules["torch"].compiler.is_dynamo_compiling():
        yield
        return
    calls = importlib.import_module("tracediff._record.external_calls")
    begun = calls.begin(name, group, tensor)
    try:
        yield
    except BaseException:
        calls.end(begun, has_returned=False)
        raise
    calls.end(begun, has_returned=True)
