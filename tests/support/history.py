"""Makes a usage file with any number of requests, as the service would have written it."""

import time
from contextlib import closing
from datetime import date
from random import Random

from sidecar.service.usage import waits
from sidecar.service.usage.batch import Batch
from sidecar.service.usage.file import UsageFile
from sidecar.service.usage.history import Entry
from sidecar.service.usage.totals import Sums

MODELS = ("qwen3:32b", "gemma3:4b", "nomic-embed-text:latest")


def entry(arrived, wait=0.0, seconds=1.0, caller="alice", **fields):
    """A request that waited behind other callers, and then ran."""
    plain = dict.fromkeys(("wait_own_limit", "wait_own_requests", "wait_upstream", "wait_operator", "load_seconds"), 0)
    plain |= {"id": f"{round(arrived * 1000) % 16**12:012x}", "arrived": arrived, "ended": arrived + wait + seconds}
    plain |= {"caller": caller, "source": "10.0.0.7/curl", "priority": "normal", "route": "/api/chat"}
    plain |= {"model": MODELS[0], "status": 200, "outcome": "ok", "prompt_tokens": 800, "output_tokens": 200}
    plain |= {"gpu_seconds": seconds, "wait_other_callers": wait, "waited_for": None}
    plain["runs"] = f"[[{wait:.4f},{wait + seconds:.4f}]]" if seconds else "[]"
    return Entry(**plain | fields)


def write(path, entries, events=()):
    batch = Batch()
    batch.events += events
    with closing(UsageFile(path, writable=True)) as file:
        for each in entries:
            _add(batch, each)
            if len(batch.entries) == 50_000:
                file.write(batch, date.today().isoformat(), {})
                batch = Batch()
        file.write(batch, date.today().isoformat(), {})


def of_rows(rows):
    """A batch that has only the daily sums of format 1."""
    batch = Batch()
    for row in rows:
        batch.add_usage(row[:3], row[3:])
    return batch


def random_entries(count, days, callers=40, seed=1):
    """Up to now, one after the other on the GPU."""
    dice = Random(seed)
    step = days * 86_400 / count
    first = time.time() - days * 86_400
    for index in range(count):
        wait = dice.choice([0.0, dice.expovariate(1), dice.expovariate(1 / 60)])
        caller, other = (f"user{dice.randrange(callers)}" for _ in range(2))
        fields = {"model": dice.choice(MODELS), "waited_for": other if wait else None}
        yield entry(first + index * step - wait, wait, step * dice.random(), caller, **fields)


def _add(batch, each):
    day, hour = time.strftime("%Y-%m-%d %H:00", time.localtime(each.ended)).split()
    used = (each.prompt_tokens, each.output_tokens, each.gpu_seconds)
    batch.entries.append(each)
    batch.add_usage((day, each.caller, each.model), (1, 0, *used, each.wait.total, 0.0))
    for by, name in (("caller", each.caller), ("model", each.model), ("hour", hour)):
        batch.add_total((by, day, name), Sums(1, 0, *used, 0.0, waits.one(each.waited)))
