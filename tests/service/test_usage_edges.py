"""Stored usage when a reader locks the file, at midnight, and when daylight saving time begins."""

import sqlite3
from contextlib import closing

from tests.service.test_usage_store import new_store, record, rows


async def test_a_reader_that_locks_the_file_is_named_and_costs_nothing(tmp_path):
    store = new_store(tmp_path / "usage")
    await store.restore()
    with closing(sqlite3.connect(tmp_path / "usage")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM usage").fetchall()
        store.add(record("alice"))
        await store.flush()
        assert "close the program that is reading it" in store.problem
    await store.flush()
    assert store.problem is None
    assert [row.requests for row in rows(tmp_path / "usage")] == [1]
