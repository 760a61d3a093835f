"""The circuit breaker: while the upstream is away or failing, only one request at a time tries it."""

from collections.abc import Collection

FAILURES_TO_OPEN = 5
FIRST_COOLDOWN = 0.5
LONGEST_COOLDOWN = 8.0


class Breaker:
    def __init__(self) -> None:
        self.close()

    def close(self) -> None:
        self.opened: float | None = None
        self.cause = ""
        self.away = False  # nothing accepts connections
        self.probing = False
        self.next_probe = 0.0
        self._cooldown = FIRST_COOLDOWN
        self._failures = 0
        self._failed_callers: set[str] = set()

    @property
    def state(self) -> str:
        return "closed" if self.opened is None else "half-open" if self.probing else "open"

    @property
    def is_troubled(self) -> bool:
        return self.opened is not None or self._failures > 0

    @property
    def open_for_all(self) -> bool:
        return self.opened is not None and (self.away or len(self._failed_callers) > 1)

    def holds(self, callers: Collection[str]) -> bool:
        """One caller's failures may be its own doing, so they hold the queue only while it is alone there."""
        return self.opened is not None and (
            self.open_for_all or all(caller in self._failed_callers for caller in callers)
        )

    def unreachable(self, cause: str, now: float) -> None:
        self.away = True
        self._open(cause, now)

    def failed(self, caller: str, cause: str, now: float) -> None:
        self._failures += 1
        if len(self._failed_callers) < 2:
            self._failed_callers.add(caller)
        if self._failures >= FAILURES_TO_OPEN or self.probing:
            self._open(cause, now)

    def _open(self, cause: str, now: float) -> None:
        if self.opened is None:
            self.opened = now
        elif self.probing:
            self._cooldown = min(2 * self._cooldown, LONGEST_COOLDOWN)
        self.cause, self.probing, self.next_probe = cause, False, now + self._cooldown
