"""Hashes of a few elements of each tensor. Nothing is added up, so equal tensors give equal hashes on any device."""

import ctypes
import hashlib
import math
import operator
import zlib
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from tracediff._record import errors
from tracediff._record.numbers.fetching import Fetches

_SAMPLED_ELEMENTS, _FEWEST_SKETCHED = 128, 16
_SIGNS = [[byte % 2 * 2 - 1 for byte in hashlib.shake_128(bytes(row)).digest(_SAMPLED_ELEMENTS)] for row in range(4)]
_ALL_OF_THE_FIRST, _CHECKS_A_DOUBLING, _LONGEST_INTERVAL = 16, 2, 512


class Digest(NamedTuple):
    hash: int
    #: The largest element, which is NaN if any is.
    peak: float
    dimensions: int
    #: For a tensor on a GPU, if it was asked for.
    sketch: list[float] | None


def is_due(count: int) -> bool:
    """Whether to check the event that so many came before: often at first, and then sparsely."""
    interval = min(_LONGEST_INTERVAL, (1 << count.bit_length()) // (2 * _CHECKS_A_DOUBLING))
    return count < _ALL_OF_THE_FIRST or count % interval == 0


def of_text(value: object) -> int:
    """For a value that is made of Python's own types."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest(), "little")


def begin(
    fetches: Fetches, tensors: Sequence[Any], then: Callable[[dict[int, Digest]], None], sketched: Container[int] = ()
) -> None:
    """Calls `then` later, with the digest at each index whose tensor could be read.

    `sketched` has the indices of those that each rank computes for itself. A GPU's kernels may add in any order, so
    there a hash that differs may only be rounding.
    """
    alike: dict[tuple[Any, Any], list[tuple[int, Any, Any]]] = {}
    for index, tensor in enumerate(tensors):
        with errors.ignoring(RuntimeError):
            if tensor is not None:
                sample = _sample(tensor)
                alike.setdefault((tensor.device, tensor.dtype), []).append((index, sample, tensor.amax()))
    found: dict[int, Digest] = {}
    for parts in alike.values():
        indices, samples, peaks = zip(*parts, strict=True)
        sizes = {index: (sample.numel(), tensors[index].dim()) for index, sample in zip(indices, samples, strict=True)}
        on_gpu = () if samples[0].is_cpu else sketched
        fetches.begin(torch.cat([*samples, torch.stack(peaks)]), partial(_hash, sizes, on_gpu, found))
    fetches.after_all(lambda: then(found))


def _sample(tensor: Any) -> Any:
    """It raises for a tensor whose memory has been freed, as that of a sharded one may be."""
    count = min(tensor.numel(), _SAMPLED_ELEMENTS)
    # An odd stride does not stay in one column.
    stride = tensor.numel() // count - 1 | 1
    if tensor.is_contiguous():
        return tensor.as_strided((count,), (stride,))
    checked = tensor.as_strided(tensor.shape, tensor.stride())
    return checked.take(torch.arange(0, count * stride, stride, device=tensor.device))


def _hash(sizes: dict[int, tuple[int, int]], sketched: Container[int], found: dict[int, Digest], packed: Any) -> None:
    """`sizes` has the length of each sample, and the dimensions of its tensor."""
    width, start = packed.element_size(), 0
    data = ctypes.string_at(packed.data_ptr(), packed.numel() * width)
    for (index, (size, dimensions)), peak in zip(sizes.items(), packed[-len(sizes) :].tolist(), strict=True):
        # Which of two zeros is the larger is left to chance, and adding one settles it.
        content = data[start : start + size * width] + repr(peak + 0.0).encode()
        sketch = _sketch(packed[start // width :][:size].tolist()) if index in sketched else None
        found[index] = Digest(zlib.crc32(content), peak, dimensions, sketch)
        start += size * width


def _sketch(sample: list[float]) -> list[float] | None:
    """Four sums with random signs. Of a few elements they would tell too much."""
    sums = [sum(map(operator.mul, signs, sample)) for signs in _SIGNS]
    return sums if len(sample) >= _FEWEST_SKETCHED and all(map(math.isfinite, sums)) else None
