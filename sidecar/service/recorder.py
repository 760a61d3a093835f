"""Hands each request's record to the log, the metrics, the status and the usage store."""

import asyncio
from collections.abc import Callable

from sidecar.proxy.chores import log_fault
from sidecar.proxy.record import Record

BATCH_SECONDS = 0.1


class Recorder:
    """It works in batches: no answer waits for it, and the same code run in a row takes less CPU."""

    def __init__(self, *readers: Callable[[Record], None]) -> None:
        self._readers = readers
        self._records: list[Record] = []

    def add(self, record: Record) -> None:
        if not self._records:
            asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)
        self._records.append(record)

    def flush(self) -> None:
        records = self._records
        self._records = []
        for read in self._readers:
            for record in records:
                try:
                    read(record)
                except Exception as error:  # it costs this reader this record, and nothing more
                    log_fault(error)
