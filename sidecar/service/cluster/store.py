"""What the sidecars keep in Valkey: a stream of what they took from buckets, and each one's daily counts.

Valkey only carries numbers. Every decision is made in the core.
"""

import asyncio
import secrets
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from valkey.asyncio import Connection, ConnectionPool
from valkey.exceptions import ValkeyError

from sidecar.core.policy import Account
from sidecar.core.snapshot import QuotaCount

TIMEOUT = 0.25
PAGE = 200

Spends = list[tuple[Account, float]]

_PREFIX = "ollama-sidecar:"
_STREAM = f"{_PREFIX}spends"
# One atomic step, so that of two sidecars that claim the last of a quota, exactly one sees the other's claim.
# Each sets its own totals, so a repeat counts nothing twice. What it has pending counts while its lease lasts.
_WRITE = """
local stream, epoch, lease = KEYS[1], KEYS[2], KEYS[3]
local sidecar, entry, counts = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
local time = redis.call('TIME')
redis.call('SET', lease, '', 'EX', 5)
redis.call('SET', epoch, time[1] .. time[2], 'NX')
if entry ~= '' then redis.call('XADD', stream, 'MAXLEN', '~', 10000, '*', 'json', entry) end
local totals = {}
for index, count in ipairs(counts) do
    local quota, own, used, pending = KEYS[3 + index], count[1], 0, 0
    local fields = redis.call('HGETALL', quota)
    for at = 1, #fields, 2 do
        local stored = cjson.decode(fields[at + 1])
        if fields[at] == sidecar then
            own = math.max(own, stored[1])
        else
            used, pending = used + stored[1], pending + stored[2] * redis.call('EXISTS', stored[3])
        end
    end
    redis.call('HSET', quota, sidecar, cjson.encode({own, count[2], lease}))
    redis.call('EXPIRE', quota, 2 * 86400)
    totals[index] = {own, {used, pending}}
end
return cjson.encode({redis.call('GET', epoch), time[1] + time[2] / 1e6, totals[1] and totals})
"""


class StoreError(Exception):
    """Valkey is slow, absent or unwilling. The message never holds the password."""


class Reply(NamedTuple):
    epoch: str  # changes when Valkey loses its data
    time: float  # by Valkey's clock
    # For each count: the most that this sidecar has told, and the others' sum.
    totals: tuple[tuple[float, QuotaCount], ...] = ()


_REPLY = msgspec.json.Decoder(Reply)
_ENTRY = msgspec.json.Decoder(tuple[str, Spends])


class Store:
    def __init__(self, url: str, password: str | None, sidecar: str) -> None:
        pool = ConnectionPool.from_url(url, password=password, socket_timeout=None)
        self._writer: Connection = pool.make_connection()  # type: ignore[no-untyped-call]
        self._reader: Connection = pool.make_connection()  # type: ignore[no-untyped-call]
        self._password = password
        self._sidecar = sidecar
        self._process = secrets.token_hex(6)
        self._lease = secrets.token_hex(6)
        self.is_behind = True
        self.rewind()

    def rewind(self) -> None:
        self._cursor = b"0"

    async def write(self, spends: Spends, day: str, counts: dict[Account, QuotaCount]) -> Reply:
        quotas = [f"{_PREFIX}quota:{day}:{' '.join(account)}" for account in counts]
        keys = [_STREAM, f"{_PREFIX}epoch", f"{_PREFIX}lease:{self._lease}", *quotas]
        entry = msgspec.json.encode((self._process, spends)) if spends else b""
        arguments = self._sidecar, entry, msgspec.json.encode(list(counts.values()))
        reply = await self._ask(self._writer, TIMEOUT, "EVAL", _WRITE, len(keys), *keys, *arguments)
        try:
            return _REPLY.decode(reply)
        except (ValueError, TypeError):
            raise StoreError("its answer cannot be read; something else may use the same keys") from None

    async def read(self, wait: bool) -> list[tuple[float, Spends]]:
        """The next page of what others took, each entry with its time by Valkey's clock."""
        command = "XREAD", "COUNT", PAGE, *(("BLOCK", 1000) if wait else ()), "STREAMS", _STREAM, self._cursor
        streams = await self._ask(self._reader, 2.0, *command)
        entries = streams[0][1] if streams else []
        page = []
        self.is_behind = len(entries) == PAGE
        for id, fields in entries:
            self._cursor = id
            with suppress(ValueError):
                process, spends = _ENTRY.decode(fields[1])
                if process != self._process:
                    page.append((int(id.partition(b"-")[0]) / 1000, spends))
        return page

    async def hang_up(self) -> None:
        self._lease = secrets.token_hex(6)  # what was pending under the old one may never be taken back
        for connection in (self._writer, self._reader):
            await connection.disconnect(nowait=True)

    async def _ask(self, connection: Connection, timeout: float, *command: object) -> Any:
        try:
            async with asyncio.timeout(timeout):
                await connection.send_command(*command)
                return await connection.read_response()
        except TimeoutError:
            raise StoreError(f"no answer within {timeout:g} s") from None
        except (ValkeyError, OSError, RuntimeError) as error:  # the last is uvloop's, for a socket that has closed
            raise StoreError(str(error).replace(self._password, "...") if self._password else str(error)) from None
