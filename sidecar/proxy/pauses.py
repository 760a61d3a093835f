"""The callers whom an operator has paused."""

from collections.abc import Iterator
from math import inf

from msgspec import Struct

from sidecar.protocol.text import matches
from sidecar.proxy.caller import Caller


class Selection(Struct, frozen=True):
    """Callers, as an operator names them."""

    text: str
    is_pattern: bool = True  # a caller may have put a `*` into its own name

    def has_name(self, name: str) -> bool:
        return matches(self.text, name) if self.is_pattern else self.text == name

    def covers(self, other: "Selection") -> bool:
        return self.has_name(other.text) if self.is_pattern else self == other

    def has(self, caller: Caller) -> bool:
        return any(map(self.has_name, caller.names))


EVERYBODY = Selection("*")


class Pauses:
    def __init__(self) -> None:
        self.holds_everybody = False  # for a moment, and not at an operator's wish
        self._ends: dict[Selection, float] = {}

    def __iter__(self) -> Iterator[tuple[Selection, float]]:
        """Each with the time at which it ends by itself."""
        return iter(list(self._ends.items()))

    def __contains__(self, selection: Selection) -> bool:
        return selection in self._ends

    @property
    def next_end(self) -> float:
        return min(self._ends.values(), default=inf)

    def holds(self, caller: Caller) -> bool:
        return self.holds_everybody or (bool(self._ends) and any(selection.has(caller) for selection in self._ends))

    def add(self, selection: Selection, end: float) -> None:
        self._ends[selection] = end

    def remove(self, selection: Selection) -> None:
        del self._ends[selection]
