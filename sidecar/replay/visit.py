"""A call while it is in the simulated sidecar, under one configuration."""

from functools import cache
from typing import NamedTuple

from msgspec import Struct

from sidecar.config.settings import Key, Settings
from sidecar.core.request import Priority, Request, TicketId, Usage
from sidecar.protocol.apis import UNKNOWN_API
from sidecar.protocol.peek import RequestInfo
from sidecar.protocol.routes import OLLAMA_MODEL_ROUTES, Kind, Route
from sidecar.proxy.caller import Caller
from sidecar.proxy.placing import request_for
from sidecar.proxy.plan import Plan, fallback_for
from sidecar.replay.calls import Call
from sidecar.replay.costs import Cost
from sidecar.replay.timeline import Timer
from sidecar.replay.upstream import Job


class Visit(Struct, eq=False):
    call: Call
    caller: Caller
    request: Request
    plan: Plan
    ticket: TicketId = TicketId(0)
    job: Job | None = None  # of the attempt that is under way here
    is_answered: bool = False
    written: float = 0.0  # by attempts that were paused
    timers: list[Timer] = []  # that its end makes void

    def usage(self, cost: Cost, is_whole: bool, now: float) -> Usage:
        """As its API would report it, at the end of its answer."""
        job = self.job
        tokens = (cost.prompt_tokens, cost.output_tokens)
        if not job or job.started is None or job.read is None or not _route(self.call.entry.route).api.durations:
            return Usage(is_whole, *tokens, streamed=self.request.streams)
        durations = (job.read - job.started, now - job.read) if cost.output_tokens else (None, None)
        return Usage(is_whole, *tokens, False, self.request.streams, job.ready - job.sent, *durations)


class _Identity(NamedTuple):
    name: str
    source: str
    key_name: str | None
    user: str | None
    asked_priority: int


class Visits:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keys = {key.name: key for key in settings.auth.keys}
        self._caller = cache(self._find_caller)

    def of(self, call: Call) -> Visit:
        entry = call.entry
        caller = self._caller(_Identity(entry.caller, entry.source, entry.key_name, entry.user, entry.asked_priority))
        info = RequestInfo(
            call.asked_model,
            streams=bool(entry.streams),
            work=call.work,
            kind=entry.kind,
            is_plain=True,
            only_loads=entry.max_tokens == 0,
            unloads=bool(entry.unloads),
        )
        plan = Plan(info.model, fallback_for(_route(entry.route), info, self._settings, caller.rights))
        return Visit(call, caller, request_for(caller, info, entry.body_bytes), plan)

    def _find_caller(self, identity: _Identity) -> Caller:
        """A key is known by its name. One that the configuration lacks is let in, with no settings of its own."""
        name, source, key_name, user, asked_priority = identity
        key = self._keys.get(key_name, Key(name=key_name, sha256="")) if key_name else None
        address = source.rpartition("/")[0].rpartition("@")[2]
        id = f"{key_name or source}/{user or ''}"
        return Caller(id, name, source, address, key, user, {}, False, Priority(asked_priority)).under(self._settings)


def _route(name: str) -> Route:
    return OLLAMA_MODEL_ROUTES.get(name) or Route(name, Kind.GENERATES, UNKNOWN_API)
