"""The local day, by which quotas and usage are counted."""

import time
from datetime import date, datetime, timedelta
from functools import lru_cache


def today() -> str:
    return _day_at(int(time.time()))


@lru_cache(maxsize=1)
def _day_at(second: int) -> str:
    return date.fromtimestamp(second).isoformat()


def next_midnight() -> datetime:
    return (datetime.fromisoformat(today()) + timedelta(days=1)).astimezone()
