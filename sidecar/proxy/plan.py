"""What follows when an attempt fails: another at the same model, one at the fallback, or the end.

    asked model ── fails, or is turned away ──> fallback ──> the end
    asked model ── is too slow to come ───────> fallback ── fails ──> asked model ──> the end

So a request falls back once at most. Each model has its own retries; one on another server has none.
"""

import random
import time
from email.utils import parsedate_to_datetime
from math import inf
from typing import NamedTuple

from sidecar.config.rights import Rights
from sidecar.config.settings import Fallback, Settings
from sidecar.core.request import FallbackOffer, OtherServer
from sidecar.core.snapshot import DenialReason
from sidecar.protocol.models import parse_model
from sidecar.protocol.peek import RequestInfo
from sidecar.protocol.routes import Kind, Route, is_openai_url
from sidecar.proxy.attempt import Attempt
from sidecar.proxy.refusal import Denied, Outcome, Refusal
from sidecar.proxy.upstream.client import Answer, CutShort, Dropped, Unreachable

FIRST_BACKOFF = 0.25
LONGEST_BACKOFF = 8.0
MOST_DROPS = 3  # a request under which the connection breaks this often may be what kills Ollama

# Not the caller's own limits, and not an operator's decision.
_GROUNDS_FOR_FALLBACK = (
    Outcome.QUEUE_FULL,
    Outcome.WAITED_TOO_LONG,
    Outcome.UPSTREAM_AWAY,
    Outcome.UPSTREAM_FAILED,
    Outcome.UPSTREAM_SILENT,
)


class Retry(NamedTuple):
    """There is to be another attempt, at the plan's `model`."""

    delay: float = 0.0


class Plan:
    def __init__(self, asked_model: str, fallback: Fallback | None) -> None:
        self.asked_model = asked_model
        self.model = asked_model  # of the attempt that is due
        self.fallback: Fallback | None = None  # the one that this attempt goes to, if any
        self.retries = 0  # in all
        self.note: str | None = None  # for the log: why the fallback did not answer
        self._unused_fallback = fallback
        self._is_past_fallback = False
        self._may_return = False  # from the fallback to the model that was asked for
        self._retries_here = 0
        self._drops_here = 0

    @property
    def is_elsewhere(self) -> bool:
        return bool(self.fallback and self.fallback.url)

    @property
    def server(self) -> OtherServer | None:
        return _server_of(self.fallback) if self.fallback else None

    @property
    def offer(self) -> FallbackOffer | None:
        fallback = self._unused_fallback
        if not fallback:
            return None
        return FallbackOffer(inf if fallback.after_wait is None else fallback.after_wait, _server_of(fallback))

    def replace_fallback(self, fallback: Fallback | None) -> None:
        """After a reload. It gives no second chance to a request that has had its one."""
        if not self._is_past_fallback:
            self._unused_fallback = fallback

    def commit(self) -> None:
        """No other model may take over from now on, as when this one has begun its answer."""
        self._unused_fallback = None
        self._is_past_fallback = True
        self._may_return = False

    def after_answer(self, attempt: Attempt, settings: Settings) -> Retry | None:
        """None if the client is to have this answer."""
        assert attempt.answer
        status = attempt.answer.response.status
        if status in settings.upstream.retry_on and not self.is_elsewhere:
            if (attempt.began_in_outage or attempt.found_outage) and settings.upstream.outage_wait:
                return Retry()  # the breaker holds it, and it costs no retry
            asked_delay = _retry_after(attempt.answer)
            is_soon_enough = asked_delay <= max(settings.upstream.outage_wait, LONGEST_BACKOFF)
            if self._retries_here < settings.upstream.retries and is_soon_enough:
                return Retry(max(asked_delay, self._count_retry()))
        if self._may_return and status != 200:
            return self._return(f"its fallback answered {status}")
        return self._fall_back() if status >= 500 or status == 429 else None

    def after_refusal(self, attempt: Attempt, refusal: Refusal, settings: Settings) -> Retry | None:
        """None if the client is to have this refusal."""
        if attempt.is_relayed and not isinstance(refusal, CutShort):
            return None
        if isinstance(refusal, Unreachable | Dropped) and not self.is_elsewhere:
            retry = self._after_break(attempt, refusal, settings)
            if retry:
                return retry
        has_grounds = refusal.outcome in _GROUNDS_FOR_FALLBACK
        if self._may_return and (has_grounds or refusal.status == 429):
            return self._return(f"its fallback failed: {refusal.message}")
        if not isinstance(refusal, Denied):
            return self._fall_back() if has_grounds else None
        if refusal.denial.by_own_limit:
            return None
        if refusal.denial.reason is DenialReason.FALLBACK_DUE:
            return self._fall_back(may_return=True) or Retry()  # a reload may have taken the fallback away
        return self._fall_back()

    def _after_break(self, attempt: Attempt, refusal: Refusal, settings: Settings) -> Retry | None:
        if isinstance(refusal, Unreachable) or (attempt.began_in_outage and not attempt.is_relayed):
            return Retry() if settings.upstream.outage_wait else None  # the breaker holds it, and it costs no retry
        if attempt.was_spare:  # it costs no retry, so only the pause keeps it from spinning
            return Retry(0.0 if attempt.found_outage else FIRST_BACKOFF)
        self._drops_here += 1
        if self._drops_here >= MOST_DROPS or self._retries_here >= settings.upstream.retries:
            refusal.is_final = True
            return None
        backoff = self._count_retry()
        return Retry(backoff if self._drops_here > 1 else 0.0)  # the first is likely a connection that had gone stale

    def _count_retry(self) -> float:
        """Returns the pause before it."""
        backoff = min(FIRST_BACKOFF * 2.0 ** min(self._retries_here, 16), LONGEST_BACKOFF)
        self._retries_here += 1
        self.retries += 1
        return backoff * random.uniform(0.5, 1.5)

    def _fall_back(self, may_return: bool = False) -> Retry | None:
        fallback = self._unused_fallback
        if not fallback:
            return None
        self.commit()
        self._may_return = may_return
        is_ollama = not _is_service(fallback)
        return self._move_to((is_ollama and parse_model(fallback.to).name) or fallback.to, fallback)

    def _return(self, note: str) -> Retry:
        """A slow answer beats none."""
        self._may_return = False
        self.note = note
        return self._move_to(self.asked_model, None)

    def _move_to(self, model: str, fallback: Fallback | None) -> Retry:
        self.model = model
        self.fallback = fallback
        self._retries_here = 0
        self._drops_here = 0
        return Retry()


def fallback_for(route: Route, info: RequestInfo, settings: Settings, rights: Rights) -> Fallback | None:
    """Embeddings have none: another model's vectors would silently spoil an index."""
    if route.kind is not Kind.GENERATES or not info.is_plain or info.only_loads:
        return None
    for fallback in settings.fallbacks:
        if fallback.model == info.model and (route.portable or not _is_service(fallback)):
            return fallback if rights.allows(parse_model(fallback.to).full) else None
    return None


def _server_of(fallback: Fallback) -> OtherServer | None:
    """An Ollama runs one request at a time unless it is told otherwise. A service has room for any number."""
    if not fallback.url:
        return None
    return OtherServer(fallback.url, fallback.slots or (inf if _is_service(fallback) else 1))


def _is_service(fallback: Fallback) -> bool:
    return is_openai_url(fallback.url or "")


def _retry_after(answer: Answer) -> float:
    text = answer.response.headers.get("Retry-After", "0")
    try:
        return float(text) if text[:1].isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
