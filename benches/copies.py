"""Makes the files of many ranks from those of the last one, since that many processes do not fit on one machine."""

import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

HEADER_BYTES = 20


def _frames(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The lap, start and end of the records of each frame. docs/journal.md has the layout."""
    (half,) = struct.unpack_from("<Q", data, 12)
    for start in range(HEADER_BYTES, len(data), half):
        (lap,), at = struct.unpack_from("<Q", data, start), start + 8
        while data[at]:
            length = shift = 0
            while not shift or data[at - 1] & 0x80:
                length, shift, at = length | (data[at] & 0x7F) << shift, shift + 7, at + 1
            yield lap, at, at + length
            at += length + 4


def _as_rank(data: bytes, last: int, rank: int) -> bytes:
    """JSON may be padded with spaces, so no length changes."""
    own = str(rank).rjust(len(str(last))).encode()
    data = re.sub(rb'(?<="rank":)( ?)%d\b' % last, lambda found: found[1] + own, data)
    return re.sub(rb'("token": ?")\w{5}', lambda found: found[1] + b"%05d" % rank, data)


def copy_journal(file: Path, ranks: int) -> None:
    data = bytearray(file.read_bytes())
    frames = [(*frame, bytes(data[frame[1] : frame[2]])) for frame in _frames(bytes(data))]
    naming = [frame for frame in frames if b'"rank":' in frame[3] or b'"token":' in frame[3]]
    for rank in range(ranks - 1):
        for lap, start, end, records in naming:
            own = _as_rank(records, ranks - 1, rank)
            data[start : end + 4] = own + struct.pack("<I", zlib.crc32(own, lap))
        file.with_name(f"copy{rank}.tdj").write_bytes(data)


def copy_summaries(file: Path, ranks: int) -> None:
    data = file.read_bytes()
    for rank in range(ranks - 1):
        file.with_name(f"copy{rank}.tdn").write_bytes(_as_rank(data, ranks - 1, rank))
