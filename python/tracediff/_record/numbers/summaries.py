"""A summary is a tensor's norm, its sum, and a few projections on waves. It shows how far apart two tensors are.

A wave's phase is linear in an element's index. So the summaries of shards add up to that of the whole tensor, once
analysis has turned each by the phase of its offset. `model/summary.rs` has the same frequencies.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tracediff._record import errors, torch_versions
from tracediff._record.numbers.fetching import Fetches, unseen

WAVES = 4
#: The norm, the sum, and the cosine and sine part of each wave.
LENGTH = 2 + 2 * WAVES
_GOLDEN_RATIO = 0.6180339887498949
_SAMPLED_ELEMENTS, _FEW_ELEMENTS = 128, 1 << 13
#: A longer table of phases would take more memory than it is worth.
_LONGEST_TABLE = 1 << 19
#: Elements are widened to float32 this many at a time. On a GPU, each chunk costs more launches.
_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 1 << 19, 1 << 22
_ALL_OF_THE_FIRST, _CHECKS_A_DOUBLING, _LONGEST_INTERVAL = 16, 2, 512


class Found(NamedTuple):
    #: It ends early for a small tensor, and where a number is not finite.
    summary: list[float]
    #: The largest magnitude, which is NaN if any element is.
    peak: float
    is_uniform: bool


def is_due(count: int) -> bool:
    """Whether to check event number `count`: all at first, and then fewer and fewer."""
    interval = min(_LONGEST_INTERVAL, (1 << count.bit_length()) // (2 * _CHECKS_A_DOUBLING))
    return count < _ALL_OF_THE_FIRST or count % interval == 0


def is_due_for_many(count: int) -> bool:
    """Some of the same events, for a check that costs more: 0 to 8, 32, 128, and then every 512th."""
    is_twice_a_power_of_four = count.bit_count() == 1 and count.bit_length() % 2 == 0
    return count < 8 or count % _LONGEST_INTERVAL == 0 or is_twice_a_power_of_four


def most_numbers(elements: int) -> int:
    """Half as many numbers as a tensor has elements cannot give it away."""
    return max(1, min(LENGTH, elements // 2))


@functools.lru_cache(maxsize=512)
def _waves(sizes: tuple[int, ...], later_dimensions: int, device: Any) -> Any:
    """A row for each index into `sizes`: 1, then each cosine, then each sine. Nothing is copied from the host."""
    with torch.inference_mode(False):
        turns = torch.zeros(1, WAVES, dtype=torch.float64, device=device)
        for dimension, size in zip(range(later_dimensions + len(sizes) - 1, -1, -1), sizes, strict=False):
            numbers = torch.arange(1, WAVES + 1, dtype=torch.float64, device=device) + WAVES * dimension
            indices = torch.arange(size, dtype=torch.float64, device=device)
            turns = (turns[:, None] + indices[:, None] * (numbers * _GOLDEN_RATIO).frac()).flatten(0, 1)
        angles = turns.frac() * math.tau
        return torch.cat([torch.ones_like(angles[:, :1]), angles.cos(), angles.sin()], 1).float()


def _rows_in_chunk(matrix: Any) -> int:
    return max(1, (_CPU_CHUNK_ELEMENTS if matrix.is_cpu else _GPU_CHUNK_ELEMENTS) // int(matrix.shape[1]))


def _wide_chunks(matrix: Any) -> Iterator[Any]:
    """Its rows in float32. Each chunk overwrites the last, since malloc may not reuse what is freed between them."""
    first, *others = matrix.split(_rows_in_chunk(matrix))
    yield (wide := first.float())
    for chunk in others:
        yield chunk if chunk.dtype == wide.dtype else wide[: len(chunk)].copy_(chunk)


def _norm(matrix: Any) -> Any:
    """Row by row, since a CPU adds a long run of float32 inexactly."""
    return torch.linalg.vector_norm(torch.linalg.vector_norm(matrix, dim=1), dim=0, keepdim=True)


def of_whole(tensor: Any) -> Any:
    """Work on the device, for `finish`: the norm, and the sums over each pair of a row's wave and a column's."""
    shape, device = tuple(tensor.shape) or (1,), tensor.device
    split = min(range(len(shape)), key=lambda at: max(math.prod(shape[:at]), math.prod(shape[at:])))
    matrix = _checked(tensor).reshape(math.prod(shape[:split]), -1)
    if max(matrix.shape) > _LONGEST_TABLE:
        parts = [(part.norm(), part.sum()) for chunk in tensor.reshape(-1).split(1 << 16) for part in [chunk.float()]]
        norms, sums = (torch.stack(each) for each in zip(*parts, strict=True))
        return torch.cat([_norm(norms[None]), sums.sum()[None], sums.new_full(((LENGTH - 1) ** 2 - 1,), math.nan)])
    rows, columns = _waves(shape[:split], len(shape) - split, device), _waves(shape[split:], 0, device)
    norms, products = [], None
    for wide, waves in zip(_wide_chunks(matrix), rows.split(_rows_in_chunk(matrix)), strict=True):
        norms.append(_norm(wide))
        part = (waves.T @ wide) @ columns
        products = part if products is None else products + part
    assert products is not None
    return torch.cat([norms[0] if len(norms) == 1 else _norm(torch.cat(norms)[None]), products.flatten()])


def finish(work: Any) -> Any:
    """On the host, a summary for each row of results of `of_whole`."""
    products = work[:, 1:].reshape(-1, LENGTH - 1, LENGTH - 1)
    cosines, sines = slice(1, 1 + WAVES), slice(1 + WAVES, None)

    def pairs(of_row: slice, of_column: slice) -> Any:
        return products[:, of_row, of_column].diagonal(dim1=1, dim2=2)

    real, imaginary = pairs(cosines, cosines) - pairs(sines, sines), pairs(cosines, sines) + pairs(sines, cosines)
    return torch.cat([work[:, :2], real, imaginary], 1)


def of_rows(tensor: Any) -> Any:
    """The summary, on the device, of a tensor whose rows may come in any order. Only the last dimension has waves."""
    matrix = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() and tensor.shape[-1] <= _LONGEST_TABLE else 1)
    norms, sums = [], None
    for wide in _wide_chunks(matrix):
        norms.append(_norm(wide))
        sums = wide.sum(0) if sums is None else sums + wide.sum(0)
    norm = norms[0] if len(norms) == 1 else _norm(torch.cat(norms)[None])
    return torch.cat([norm, torch.mv(_waves((matrix.shape[1],), 0, tensor.device).T, sums)])


def begin(
    fetches: Fetches, tensors: Sequence[Any], then: Callable[[dict[int, Found]], None], whole: bool = False
) -> None:
    """Calls `then` later, with what was found at each index whose tensor could be read.

    The norm is always that of all elements. The rest is that of a sample, unless `whole`.
    """
    alike: dict[tuple[Any, Any], dict[int, tuple[Any, Any]]] = {}
    for index, tensor in enumerate(tensors):
        with errors.ignoring(RuntimeError):
            if tensor is not None:
                sample = _sample(tensor)
                alike.setdefault((tensor.device, tensor.dtype), {})[index] = tensor, sample
    found: dict[int, Found] = {}
    for (_, dtype), parts in alike.items():
        values, samples = zip(*parts.values(), strict=True)
        floats = values if dtype.is_floating_point else [sample.float() for sample in samples]
        sizes = torch.stack([*_norms(floats), *_peaks(floats)]).float()
        packed = [sizes, torch.cat(samples).float(), *(map(of_whole, values) if whole else ())]
        counts = {index: tensor.numel() for index, (tensor, _) in parts.items()}
        fetches.begin(torch.cat(packed), functools.partial(_unpack, counts, whole, found))
    fetches.after_all(lambda: then(found))


def _norms(tensors: Sequence[Any]) -> Any:
    """A CPU widens half precision by making a copy, so there a large tensor is taken in chunks."""
    if not tensors[0].is_cpu or tensors[0].element_size() >= 4:
        return torch_versions.norms_of(tensors, 2)
    parts = ([wide.norm() for wide in _wide_chunks(tensor.reshape(-1, 1))] for tensor in tensors)
    return [own[0] if len(own) == 1 else torch.stack(own).norm() for own in parts]


def _peaks(tensors: Sequence[Any]) -> Any:
    """A CPU takes ten times as long for this norm as for the two ends, which need more ops."""
    is_slow = [tensor.is_cpu and tensor.numel() > _FEW_ELEMENTS for tensor in tensors]
    ends = (torch.stack(tensor.aminmax()) if slow else tensor for tensor, slow in zip(tensors, is_slow, strict=True))
    return torch_versions.norms_of([*ends], math.inf)


def _checked(tensor: Any) -> Any:
    """It raises for a tensor whose memory has been freed, as that of a sharded one may be."""
    return tensor.as_strided(tensor.shape, tensor.stride())


def _sample(tensor: Any) -> Any:
    count = min(tensor.numel(), _SAMPLED_ELEMENTS)
    # An odd stride does not stay in one column.
    stride = tensor.numel() // count - 1 | 1
    if _checked(tensor).is_contiguous():
        return tensor.as_strided((count,), (stride,))
    return tensor.take(torch.arange(0, count * stride, stride, device=tensor.device))


def _unpack(counts: dict[int, int], whole: bool, found: dict[int, Found], packed: Any) -> None:
    """The watchdog may be the caller."""
    with unseen():
        lengths = [min(count, _SAMPLED_ELEMENTS) for count in counts.values()]
        norms, peaks, *samples, rest = packed.split(
            [len(counts), len(counts), *lengths, len(packed) - 2 * len(counts) - sum(lengths)]
        )
        padded = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True).double()
        waves = _waves((_SAMPLED_ELEMENTS,), 0, packed.device)[: padded.shape[1]].double()
        # Each row is added up by itself, so that its neighbours cannot change its last bit.
        sums = finish(rest.view(len(counts), -1))[:, 1:] if whole else (padded[:, :, None] * waves).sum(1)
        sizes = torch.tensor([[*counts.values()], lengths], dtype=torch.float64, device="cpu")
        numbers = torch.cat(
            [norms.double()[:, None], sums if whole else sums * (sizes[0] / sizes[1]).sqrt()[:, None]], 1
        )
        finite = numbers.float().isfinite().cumprod(1).sum(1)
        is_padding = torch.arange(padded.shape[1], device="cpu") >= sizes[1, :, None]
        uniform = ((padded == padded[:, :1]) | is_padding).all(1)
        rows = zip(
            counts.items(), numbers.float().tolist(), finite.tolist(), peaks.tolist(), uniform.tolist(), strict=True
        )
        for (index, count), row, known, peak, is_uniform in rows:
            found[index] = Found(row[: min(known, most_numbers(count))], peak, is_uniform)
