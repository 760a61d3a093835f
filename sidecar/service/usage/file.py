"""The usage file: an SQLite database with one row for each day, caller and model, and today's quota counts."""

import sqlite3
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from sidecar.core.policy import Account

FORMAT_VERSION = 1
DAYS_KEPT = 400
_APPLICATION_ID = 0x4F534344
_SCHEMA = f"""
BEGIN;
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
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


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
        uri = f"{path.absolute().as_uri()}?mode={'rwc' if writable else 'ro'}"
        self.db = sqlite3.connect(uri, uri=True, timeout=2, check_same_thread=False)
        self._is_checked = False
        self._day = ""  # of the last write
        self._quotas_written: Mapping[Account, float] = {}
        try:
            self._check_format(writable)
        except sqlite3.Error:
            self.db.close()
            raise

    def _check_format(self, writable: bool) -> None:
        owner, version, tables = self.db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not tables and writable:
            self.db.executescript("PRAGMA journal_mode = WAL;" + _SCHEMA)
        elif owner != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is not a usage file of ollama-sidecar")
        elif version != FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"it has format {version}, and this release reads {FORMAT_VERSION}; upgrade")

    def close(self) -> None:
        self.db.close()

    def rows(self, since: str) -> sqlite3.Cursor:
        """Tuples in the order of Row's fields."""
        return self.db.execute("SELECT * FROM usage WHERE day >= ? ORDER BY day, caller, model", (since,))

    def quotas(self, day: str) -> dict[Account, float]:
        found = self.db.execute("SELECT rule, unit, key, used FROM quotas WHERE day = ?", (day,))
        return {Account(rule, unit, key): used for rule, unit, key, used in found}

    def write(self, rows: Iterable[Row], day: str, quotas: Mapping[Account, float]) -> None:
        """Add to the usage and set the day's quota counts, all or nothing. Only counts that changed are written."""
        if not self._is_checked:
            self._check_pages()
        before = self._quotas_written if day == self._day else {}
        changed = [(day, *account, used) for account, used in quotas.items() if before.get(account) != used]
        forgotten = [(day, *account) for account in before if account not in quotas]
        with self.db:
            self.db.executemany(_ADD, rows)
            self.db.executemany("INSERT OR REPLACE INTO quotas VALUES (?,?,?,?,?)", changed)
            self.db.executemany("DELETE FROM quotas WHERE (day, rule, unit, key) = (?,?,?,?)", forgotten)
            if day != self._day:
                oldest = date.fromisoformat(day) - timedelta(days=DAYS_KEPT)
                self.db.execute("DELETE FROM usage WHERE day < ?", (oldest.isoformat(),))
                self.db.execute("DELETE FROM quotas WHERE day < ?", (day,))
        self._day = day
        self._quotas_written = quotas

    def _check_pages(self) -> None:
        (verdict,) = self.db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise sqlite3.DatabaseError(f"it is damaged: {verdict}")
        self.db.execute("PRAGMA synchronous = NORMAL")
        self._is_checked = True
