"""For the commands that read the usage file: where it is, and the days and times that people type."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import date, datetime, time, timedelta
from pathlib import Path

from sidecar.cli import Failure, local
from sidecar.cli.installer import paths
from sidecar.service import state_folder
from sidecar.service.usage.file import UsageFile

_DAYS_AGO = {"today": "0d", "yesterday": "1d"}
_MOMENT = re.compile(r"(?:(?P<day>\S+?)[ T]+(?:at +)?)?(?P<time>\d{1,2}:\d\d\S*)", re.IGNORECASE)


def find() -> Path:
    for folder in _folders():
        try:
            (folder / state_folder.USAGE).stat()
        except PermissionError:
            raise local.not_readable(folder) from None
        except OSError:
            continue
        return folder / state_folder.USAGE
    raise Failure(f"there is no {state_folder.USAGE} in {' or '.join(map(str, local.folders()))}; `serve` makes it")


def _folders() -> list[Path]:
    """What a trial with `serve` has left behind must not pass for the service's history."""
    folders = local.folders()
    prefers_service = paths.SERVICE_UNIT.exists() and not local.is_served(folders[0])
    return folders[::-1] if prefers_service else folders


@contextmanager
def opened(path: Path) -> Iterator[UsageFile]:
    try:
        with closing(UsageFile(path, writable=False)) as file:
            yield file
    except sqlite3.Error as error:
        raise Failure(f"{path} cannot be read: {error}") from None


def first_day(text: str | None, default_days: int) -> date:
    try:
        return _day(f"{default_days}d" if text is None else text)
    except ValueError:
        raise Failure(f"--since: expected a day such as 7d, yesterday, today or {date.today()}", 2) from None


def moment(text: str) -> float:
    """In Unix time. A time with no day is the last such time."""
    with suppress(ValueError, OverflowError):
        if found := _MOMENT.fullmatch(text.strip()):
            clock = found["time"]
            typed = datetime.combine(_day(found["day"] or "today"), time.fromisoformat("0" * (clock[1] == ":") + clock))
            is_to_come = typed.timestamp() > datetime.now().timestamp()
            return (typed - timedelta(days=is_to_come and not found["day"])).timestamp()
    raise Failure(f"--at: expected a time such as 15:00, yesterday 15:00 or {date.today()} 15:00:30", 2)


def _day(text: str) -> date:
    text = text.strip().lower()
    ago = re.fullmatch(r"(\d{1,4}) ?(?:d|days?)", _DAYS_AGO.get(text, text))
    day = date.today() - timedelta(days=int(ago[1])) if ago else date.fromisoformat(text)
    return max(day, date(1971, 1, 1))  # an earlier one has no Unix time
