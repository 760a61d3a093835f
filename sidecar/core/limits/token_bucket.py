"""The token bucket's arithmetic. It refills lazily, and a level below zero is a debt."""

from dataclasses import dataclass


@dataclass(slots=True)
class TokenBucket:
    rate: float
    capacity: float
    level: float
    updated: float

    def level_at(self, now: float) -> float:
        return min(self.capacity, self.level + max(0.0, now - self.updated) * self.rate)

    def missing_at(self, now: float) -> float:
        """What was taken and is not yet refilled."""
        return self.capacity - self.level_at(now)

    def reaches(self, level: float) -> float:
        """The moment from which the refill has supplied `level` tokens."""
        return self.updated + max(0.0, level - self.level) / self.rate

    def take(self, amount: float, now: float) -> None:
        """Take tokens, whether or not they are there. A negative amount is a refund."""
        self.level = min(self.capacity, self.level_at(now) - amount)
        self.updated = max(self.updated, now)

    def retune(self, rate: float, capacity: float, now: float) -> None:
        self.take(0, now)  # the time so far refills at the old rate
        self.rate = rate
        self.capacity = capacity
        self.level = min(self.level, capacity)
