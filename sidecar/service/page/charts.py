"""The figures behind the page's charts. They come from the small table of totals, however long the history is."""

from datetime import date, timedelta

from sidecar.protocol.text import Json
from sidecar.service.usage import totals
from sidecar.service.usage.file import UsageFile
from sidecar.service.usage.totals import Total

MOST_CALLERS = 10
OWN_DAYS = 7
_HOURS = [f"{hour:02}:00" for hour in range(24)]
_NOTHING = Total("", 0, 0, 0, 0, 0.0, 0.0, None, None, 0.0)


def charts(file: UsageFile, day_count: int) -> Json:
    days = _last_days(day_count)
    callers = totals.report(file.db, "caller", days[0])
    return {
        "all": _row(totals.overall(file.db, "day", days[0])),
        "callers": list(map(_row, callers[:MOST_CALLERS])),
        "callerCount": len(callers),
        "hours": _without_gaps(totals.report(file.db, "hour", days[0]), _HOURS),
        "days": _without_gaps(totals.report(file.db, "day", days[0]), days),
    }


def own_use(file: UsageFile, owner: str) -> list[Json]:
    """For each of the last days, with today last."""
    rows = []
    for day in _last_days(OWN_DAYS):
        sums = totals.of_owner(file.db, day, owner)
        tokens = sums.prompt_tokens + sums.output_tokens
        rows.append({"day": day, "requests": sums.requests, "tokens": tokens, "gpuSeconds": round(sums.gpu_seconds, 3)})
    return rows


def _last_days(count: int) -> list[str]:
    today = date.today()
    return [(today - timedelta(days=ago)).isoformat() for ago in reversed(range(count))]


def _without_gaps(found: list[Total], names: list[str]) -> list[Json]:
    by_name = {total.name: total for total in found}
    return [_row(by_name.get(name, _NOTHING._replace(name=name))) for name in names]


def _row(total: Total) -> Json:
    return {
        "name": total.name,
        "requests": total.requests,
        "unserved": total.unserved,
        "tokens": total.prompt_tokens + total.output_tokens,
        "gpuSeconds": round(total.gpu_seconds, 3),
        "busy": total.busy,
        "medianWait": total.median_wait,
        "p95Wait": total.p95_wait,
    }
