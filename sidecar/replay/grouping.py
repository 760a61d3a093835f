"""Groups, and what is typical of them."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil
from statistics import median
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def medians(samples: Iterable[tuple[K, float]]) -> dict[K, float]:
    groups = grouped(samples, lambda sample: sample[0])
    return {key: median(value for _, value in group) for key, group in groups.items()}


def percentile(ordered: Sequence[float], share: float) -> float:
    """The least value that this share of them does not exceed, as in `usage --by`."""
    return ordered[ceil(share * len(ordered)) - 1]
