"""The usage file: an SQLite database with one row for each day, caller and model, and the latest quota counts.
Since format 2 it also has the tables of history.py, totals.py and events.py.

It has a rollback journal and no write-ahead log. So all that was written is in the one file, which can be moved.
"""

import os
import sqlite3
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from sidecar.core.policy import Account
from sidecar.service.usage import events, history, totals, waits
from sidecar.service.usage.batch import Batch

FORMAT_VERSION = 2
DAYS_KEPT = 400
QUOTA_DAYS_KEPT = 7  # a clock that was wrong comes back to an earlier day
_APPLICATION_ID = 0x4F534344
_FORMAT_1 = f"""
CREATE TABLE IF NOT EXISTS usage (
    day TEXT, caller TEXT, model TEXT,
    requests INTEGER, estimated_requests INTEGER, prompt_tokens INTEGER, output_tokens INTEGER,
    gpu_seconds REAL, wait_seconds REAL, cost REAL,
    PRIMARY KEY (day, caller, model)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS quotas (
    day TEXT, rule TEXT, unit TEXT, key TEXT, used REAL,
    PRIMARY KEY (day, rule, unit, key)
) WITHOUT ROWID;
PRAGMA application_id = {_APPLICATION_ID};
"""


def _to_format_2(schema: str) -> str:
    tables = (f"CREATE TABLE {schema}.{table};" for table in (history.TABLE, totals.TABLE, events.TABLE))
    indexes = (f"CREATE INDEX {schema}.{index};" for index in history.INDEXES)
    return "".join((*tables, *indexes, totals.FROM_FORMAT_1, f"PRAGMA {schema}.user_version = 2;"))


class Row(NamedTuple):
    day: str
    caller: str
    model: str
    requests: int
    estimated_requests: int  # whose tokens the upstream did not report
    prompt_tokens: int
    output_tokens: int
    gpu_seconds: float
    wait_seconds: float
    cost: float


_ADD = "INSERT INTO usage VALUES (?,?,?,?,?,?,?,?,?,?) ON CONFLICT DO UPDATE SET " + ", ".join(
    f"{column} = {column} + excluded.{column}" for column in Row._fields[3:]
)


class UsageFile:
    """Raises sqlite3.Error for a file that is damaged, foreign or newer, without having written to it."""

    def __init__(self, path: Path, *, writable: bool) -> None:
        mode = "rwc" if writable else "rw"  # a reader too has to roll back a write that a crash cut short
        uri = f"{path.absolute().as_uri()}?mode={mode}"
        self.db = sqlite3.connect(uri, uri=True, timeout=2, check_same_thread=False)
        self._path = path
        self._is_prepared = False
        self._day = ""  # of the last write
        self._quotas_written: Mapping[Account, float] = {}
        try:
            self._opened = path.stat()
            self._check_format(writable)
        except (sqlite3.Error, OSError):
            self.db.close()
            raise

    def _check_format(self, writable: bool) -> None:
        owner, version, tables = self.db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not tables and writable:
            self.db.executescript(f"BEGIN; {_FORMAT_1} {_to_format_2('main')} COMMIT;")
        elif owner != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is not a usage file of ollama-sidecar")
        elif version == 1 and not writable:  # a reader leaves the file as it is, since release 0.1.0 may be running
            self.db.executescript(f"PRAGMA temp_store = MEMORY; {_to_format_2('temp')}")
        elif version not in (1, FORMAT_VERSION):
            raise sqlite3.DatabaseError(f"it has format {version}, and this release reads {FORMAT_VERSION}; upgrade")

    def close(self) -> None:
        self.db.close()

    def is_in_place(self) -> bool:
        """False once the file has been moved, deleted or replaced."""
        return self._path.exists() and os.path.samestat(self._path.stat(), self._opened)

    def rows(self, since: str) -> sqlite3.Cursor:
        """Tuples in the order of Row's fields."""
        return self.db.execute("SELECT * FROM usage WHERE day >= ? ORDER BY day, caller, model", (since,))

    def callers_and_models(self, day: str) -> set[tuple[str, str]]:
        return set(self.db.execute("SELECT caller, model FROM usage WHERE day = ?", (day,)))

    def quotas(self, day: str) -> dict[Account, float]:
        found = self.db.execute("SELECT rule, unit, key, used FROM quotas WHERE day = ?", (day,))
        return {Account(rule, unit, key): used for rule, unit, key, used in found}

    def write(self, batch: Batch, day: str, quotas: Mapping[Account, float]) -> None:
        """Add the batch and set the day's quota counts, all or nothing. Only counts that changed are written."""
        if not self._is_prepared:
            self._prepare_to_write()
        before = self._quotas_written if day == self._day else {}
        changed = [(day, *account, used) for account, used in quotas.items() if before.get(account) != used]
        forgotten = [(day, *account) for account in before if account not in quotas]
        with self.db:
            self.db.executemany(_ADD, (key + figures for key, figures in batch.usage.items()))
            totals.add(self.db, batch.totals)
            history.add(self.db, batch.entries)
            events.add(self.db, batch.events)
            self.db.executemany("INSERT OR REPLACE INTO quotas VALUES (?,?,?,?,?)", changed)
            self.db.executemany("DELETE FROM quotas WHERE (day, rule, unit, key) = (?,?,?,?)", forgotten)
            if day != self._day:
                self._delete_old(day)
        self._day = day
        self._quotas_written = quotas

    def _delete_old(self, today: str) -> None:
        for table, days_kept in (("usage", DAYS_KEPT), ("totals", DAYS_KEPT), ("quotas", QUOTA_DAYS_KEPT)):
            self.db.execute(f"DELETE FROM {table} WHERE day < ?", (self._oldest_kept(table, today, days_kept),))
        oldest = datetime.fromisoformat(self._oldest_kept("totals", today, history.DAYS_KEPT))
        self.db.execute("DELETE FROM requests WHERE ended < ?", (oldest.timestamp(),))

    def _oldest_kept(self, table: str, today: str, days_kept: int) -> str:
        """The clock may be wrong, so a day goes only if it is old both by the clock and by the days stored after it."""
        by_clock = (date.fromisoformat(today) - timedelta(days=days_kept)).isoformat()
        query = f"SELECT DISTINCT day FROM {table} ORDER BY day DESC LIMIT 1 OFFSET {days_kept}"
        (by_count,) = self.db.execute(query).fetchone() or ("1970-01-02",)
        return min(by_clock, str(by_count))

    def _prepare_to_write(self) -> None:
        (verdict,) = self.db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise sqlite3.DatabaseError(f"it is damaged: {verdict}")
        self.db.execute("PRAGMA journal_mode = DELETE")  # a file remembers if it was given a write-ahead log
        self.db.create_function("joined", 2, waits.joined, deterministic=True)
        if self.db.execute("PRAGMA main.user_version").fetchone() == (1,):
            self._migrate()
        self._is_prepared = True

    def _migrate(self) -> None:
        """It only adds, and in one transaction, so a kill half-way leaves format 1."""
        with self.db:
            self.db.executescript(f"BEGIN IMMEDIATE; {_to_format_2('main')} COMMIT;")
