"""Many waits, counted in bins that are each 5% wider than the last, so a median is right to within 2.5%.

The counts are the digits of one long number, in base 2**32. So two sets of waits are joined by adding their numbers.
"""

import struct
from bisect import bisect_left
from itertools import accumulate
from math import ceil, log

_SHORTEST = 0.01  # any less counts as no wait
_LONGEST = 86_400.0
_GROWTH = 1.05
_BITS = 32


def one(seconds: float) -> int:
    index = 0 if seconds < _SHORTEST else 1 + int(log(min(seconds, _LONGEST) / _SHORTEST, _GROWTH))
    return 1 << (_BITS * index)


def packed(waits: int) -> bytes:
    return waits.to_bytes(ceil(waits.bit_length() / _BITS) * _BITS // 8, "little")


def unpacked(stored: bytes) -> int:
    return int.from_bytes(stored, "little")


def joined(stored: bytes, more: bytes) -> bytes:
    return packed(unpacked(stored) + unpacked(more))


def percentiles(waits: int, *shares: float) -> list[float | None]:
    """For each share, the shortest wait that so many of them did not exceed. None if there are no waits."""
    digits = packed(waits)
    up_to = list(accumulate(struct.unpack(f"<{len(digits) * 8 // _BITS}I", digits)))
    return [_middle(bisect_left(up_to, share * up_to[-1])) if up_to else None for share in shares]


def _middle(index: int) -> float:
    return _SHORTEST * _GROWTH ** (index - 0.5) if index else 0.0
