"""Turns a request into a ticket under the limits in force, and settles the ticket when the request ends."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from sidecar.config.rules import Rulebook
from sidecar.config.settings import Settings
from sidecar.core.limits import Charge
from sidecar.core.ticket import Report, State, Ticket
from sidecar.protocol.routes import Kind
from sidecar.proxy.catalog import Catalog
from sidecar.proxy.days import today
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.gate import Gate

_RECHARGED_AT_ONCE = 200


class Admission:
    def __init__(self, gate: Gate, catalog: Catalog, settings: Settings) -> None:
        self.rules = Rulebook(settings.rate_limiting)
        # With a cluster: learns what other sidecars have used of a ticket's quotas before it is judged.
        self.consult: Callable[[Ticket], Awaitable[None]] | None = None
        self._gate = gate
        self._catalog = catalog

    def is_exempt(self, exchange: Exchange) -> bool:
        """Whether a request to a route that runs models will in fact not use this GPU."""
        ask = exchange.ask
        if ask.only_loads:
            runner, residency = (self._catalog.runner(ask.model, ask.options), self._gate.scheduler.gpu.residency)
            return ask.unloads or (residency.loaded.get(runner.weights) == runner and not residency.loading)
        return ask.is_cloud or (ask.is_plain and self._catalog.is_remote(ask.model))

    def ticket_for(self, exchange: Exchange, model: str, *, elsewhere: bool = False) -> Ticket:
        caller, ask = exchange.caller, exchange.ask
        return Ticket(
            caller=caller.id,
            runner=None if elsewhere else self._catalog.runner(model, ask.options),
            work=ask.work,
            size=len(exchange.body or b""),
            priority=caller.priority(exchange.request.headers.get("X-Priority", "")),
            weight=caller.weight,
            charges=self._charges(exchange, model),
        )

    async def enter(self, exchange: Exchange, model: str, *, elsewhere: bool = False) -> Ticket:
        """Queue the request for a model, in place of any that it was queued for before."""
        ticket = self.ticket_for(exchange, model, elsewhere=elsewhere)
        if earlier := exchange.ticket:
            exchange.earlier_wait, ticket.serial = exchange.waited(self._gate.clock()), earlier.serial  # and its place
            self._gate.release(earlier)
        exchange.ticket, exchange.model = ticket, model
        self._gate.scheduler.quotas.turn_to(today())
        if self.consult and any(charge.limit.rate is None for charge in ticket.charges):
            await self.consult(ticket)
        self._gate.submit(ticket)
        return ticket

    def settle(self, exchange: Exchange, whole: bool) -> None:
        """Free the request's place or slot, and charge what it used. Harmless when repeated."""
        ticket, meter = exchange.ticket, exchange.meter
        if not ticket:
            return
        if ticket.state is State.RUNNING:
            weights = ticket.runner.weights if ticket.runner else ""
            guess = 0 if exchange.ask.only_loads else self._gate.scheduler.gpu.costs.prompt_tokens(ticket.work, weights)
            if meter:
                if not whole and exchange.ask.streams and meter.has_ended:  # some clients hang up right there
                    whole, exchange.status, exchange.outcome = True, 200, "ok"
                exchange.report = meter.report(whole, guess, exchange.route.kind is Kind.GENERATES and bool(guess))
                self._catalog.prove(exchange.model)
            elif ticket.answered is not None:  # with an error: a request, but no tokens
                exchange.report = Report()
            elif exchange.was_delivered and not ticket.spare:
                exchange.report = Report(prompt_tokens=guess, estimated=True)
        self._gate.release(ticket, exchange.report)

    async def configure(self, settings: Settings, exchanges: Iterable[Exchange]) -> None:
        """Put new limits in force, also for the requests that are being held."""
        self.rules = Rulebook(settings.rate_limiting)
        scheduler = self._gate.scheduler
        scheduler.configure(settings.policy, self.rules.limits, self._gate.clock())
        for index, exchange in enumerate(exchanges):
            if (ticket := exchange.ticket) and ticket.state is State.HELD:
                scheduler.recharge(ticket, self._charges(exchange, exchange.model), self._gate.clock())
            if index % _RECHARGED_AT_ONCE == 0:
                self._gate.step()
                await asyncio.sleep(0)
        self._gate.step()

    def _charges(self, exchange: Exchange, model: str) -> list[Charge]:
        caller = exchange.caller
        limits = self.rules.limits_for(caller.key.group if caller.key else None, model, exchange.route.name)
        return [Charge(limit, caller.counted_by(key)) for limit, key in limits]
