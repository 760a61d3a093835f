"""An exchange's dealings with the scheduler: its ticket, from being submitted to being settled."""

from collections.abc import Awaitable, Callable, Mapping
from math import inf

from msgspec.structs import replace

from sidecar.config.rules import Rulebook, policy_for
from sidecar.config.settings import Fallback, Settings
from sidecar.core.policy import Account
from sidecar.core.request import Request, Target, Usage
from sidecar.core.snapshot import Seniority, State, TicketView
from sidecar.protocol.peek import Options
from sidecar.protocol.routes import Kind
from sidecar.proxy.abandoned_places import AbandonedPlaces
from sidecar.proxy.caller import Caller
from sidecar.proxy.exchange import Exchange, Receipt, Submission
from sidecar.proxy.inbound.guards import Guards
from sidecar.proxy.inbound.model_access import no_longer_allowed
from sidecar.proxy.pauses import Pauses
from sidecar.proxy.placing import request_for, target_for
from sidecar.proxy.plan import Plan, Retry, fallback_for
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.proxy.upstream.catalog import Catalog
from sidecar.proxy.upstream.headers import has_fallen_back

# In a cluster: reserves a request's share of its quotas, and learns what other sidecars have reserved.
ReserveQuotas = Callable[[Mapping[Account, int]], Awaitable[None]]


class Tickets:
    def __init__(
        self,
        settings: Settings,
        driver: SchedulerDriver,
        catalog: Catalog,
        guards: Guards,
        reserve_quotas: ReserveQuotas | None,
    ) -> None:
        self.rules = Rulebook(settings.rate_limiting)
        self.pauses = Pauses()
        self.sets_aside: Callable[[Exchange], bool] | None = None  # once the process is stopping
        self._abandoned = AbandonedPlaces()
        self._guards = guards
        self._driver = driver
        self._views = driver.views
        self._catalog = catalog
        self._reserve_quotas = reserve_quotas

    def configure(self, settings: Settings) -> None:
        self.rules = Rulebook(settings.rate_limiting)
        with self._driver.tell() as (scheduler, now):
            scheduler.configure(policy_for(settings), now)

    async def submit(self, exchange: Exchange) -> Submission:
        plan = Plan(exchange.info.model, _fallback(exchange))
        request = _request(exchange)
        target = self._target(exchange, plan, exchange.info.options)
        if self._reserve_quotas and target.quotas:
            await self._reserve_quotas(self._views.reservations(request, target))
        is_paused = self._is_paused(exchange, is_waiting=True)
        with self._driver.tell() as (scheduler, now):
            old_place = None if exchange.seniority else self._abandoned.take(request, plan.asked_model, now)
            seniority = Seniority(old_place) if old_place else exchange.seniority
            ticket = scheduler.submit(request, target, now, is_paused, seniority)
            exchange.submission = Submission(ticket, request, plan, exchange.info.options)
        return exchange.submission

    async def wait_for_start(self, exchange: Exchange, submission: Submission) -> None:
        """Raises Denied if the ticket will not run. Until `stop_recalls`, Recalled may be thrown into the exchange."""
        exchange.expect(None)
        refusal = None if self._views.has_begun(submission.ticket) else no_longer_allowed(exchange)
        if refusal:
            raise refusal
        while True:
            await self._driver.wait_for_start(submission.ticket, exchange.abort)
            target = self._views.target(submission.ticket)
            if not target.runner:
                return
            await self._catalog.resolve(submission.plan.model)
            runner = self._catalog.runner(submission.plan.model, submission.options)
            if runner == target.runner:
                return
            # The name has turned out to stand for other weights than it was queued for.
            self.stop_recalls(submission)
            with self._driver.tell() as (scheduler, now):
                scheduler.retry(submission.ticket, replace(target, runner=runner), 0.0, now)

    def stop_recalls(self, submission: Submission) -> None:
        self._driver.stop_recalls(submission.ticket)

    def offer_pause(self, submission: Submission, unsent_seconds: Callable[[], float]) -> None:
        def report() -> float:
            seconds = unsent_seconds()
            submission.is_pausable = seconds < inf
            return seconds

        submission.is_pausable = True
        self._driver.offer_pause(submission.ticket, report)

    def failed(self, submission: Submission, cause: str, is_away: bool) -> None:
        with self._driver.tell() as (scheduler, now):
            scheduler.failed(submission.ticket, cause, is_away, now)

    async def retry(self, exchange: Exchange, submission: Submission, retry: Retry) -> None:
        plan = submission.plan
        options = exchange.info.options
        submission.options = self._guards.options_for_fallback(exchange, plan.model) if plan.fallback else options
        target = self._target(exchange, plan, submission.options)
        if self._reserve_quotas and target.quotas and target.quotas != self._views.target(submission.ticket).quotas:
            await self._reserve_quotas(self._views.reservations(submission.request, target))
        with self._driver.tell() as (scheduler, now):
            scheduler.retry(submission.ticket, target, retry.delay, now)

    def answered(self, submission: Submission) -> None:
        with self._driver.tell() as (scheduler, now):
            submission.answered_at = now
            submission.context = self.context(submission)
            scheduler.answered(submission.ticket, now)

    def free_slot(self, submission: Submission) -> None:
        """The upstream has finished, though its answer's counts are still to come. Harmless when repeated."""
        if self._views.state(submission.ticket) is State.RUNNING:
            with self._driver.tell() as (scheduler, now):
                scheduler.upstream_finished(submission.ticket, now)

    def settle(self, exchange: Exchange, submission: Submission) -> None:
        """Free the request's place or slot, and charge what it used. Harmless when repeated."""
        if submission.receipt:
            return
        usage = self._usage(exchange, submission)
        if exchange.reply.meter:
            self._catalog.prove(submission.plan.model)
        with self._driver.tell() as (scheduler, now):
            if exchange.attempt.is_relayed:
                scheduler.answered(submission.ticket, now)
            elif not exchange.http.transport and not exchange.reply.meter and not self._views.denial(submission.ticket):
                self._abandoned.keep(submission.request, submission.plan.asked_model, submission.ticket, now)
            runner = self._views.target(submission.ticket).runner
            view = scheduler.release(submission.ticket, usage, now)
            submission.receipt = Receipt(view, usage, runner, self._views.upstream_stops_reading())

    def revise(self, exchange: Exchange, submission: Submission, has_new_rights: bool) -> None:
        """A ticket that has yet to run gets what the exchange's new settings say."""
        submission.plan.replace_fallback(_fallback(exchange))
        if not has_new_rights and self._views.state(submission.ticket) not in (State.HELD, State.IN_DEBT):
            return
        if not self._views.is_waiting(submission.ticket) or self._views.has_begun(submission.ticket):
            return
        caller = exchange.caller
        submission.request = replace(submission.request, priority=caller.priority, weight=caller.rights.weight)
        target = self._target(exchange, submission.plan, submission.options)
        with self._driver.tell() as (scheduler, now):
            scheduler.revise(submission.ticket, submission.request, target, now)

    def follow_pauses(self, exchange: Exchange, submission: Submission) -> None:
        if submission.receipt:
            return
        is_paused = self._is_paused(exchange, self._views.is_surely_waiting(submission.ticket))
        if is_paused != self._views.is_suspended(submission.ticket):
            with self._driver.tell() as (scheduler, now):
                (scheduler.suspend if is_paused else scheduler.resume)(submission.ticket, now)

    def _is_paused(self, exchange: Exchange, is_waiting: bool) -> bool:
        """In a drain, an answer that cannot wait for the next process goes on in spite of a pause, or it is lost."""
        if not self.sets_aside:
            return self.pauses.holds(exchange.caller)
        exchange.is_set_aside |= is_waiting and self.sets_aside(exchange)
        return exchange.is_set_aside or (not exchange.reply.meter and self.pauses.holds(exchange.caller))

    def model_unloaded(self, exchange: Exchange) -> None:
        """By a request that did nothing else, and so had no ticket."""
        with self._driver.tell() as (scheduler, now):
            scheduler.model_unloaded(self._catalog.runner(exchange.info.model).weights, _request(exchange), now)
        self._driver.wants_poll.set()

    # Queries

    def is_needed(self, exchange: Exchange) -> bool:
        """Whether the request will use this GPU."""
        info = exchange.info
        if not exchange.route.runs_model and not (exchange.route.loads_model and self._catalog.offers.is_router):
            return False
        if info.only_loads or (info.only_renders and self._catalog.is_ollama):
            is_loaded = self._views.is_loaded(self._catalog.runner(info.model, info.options))
            return not info.only_unloads and (not is_loaded or self.pauses.holds(exchange.caller))
        return not info.is_cloud and not (info.is_plain and self._catalog.is_remote(info.model))

    def view(self, submission: Submission) -> TicketView:
        return (
            submission.receipt.ticket
            if submission.receipt
            else self._views.ticket(submission.ticket, self._driver.clock())
        )

    def context(self, submission: Submission) -> int:
        return self._views.context(submission.ticket) or submission.context

    def forecast(self, submission: Submission) -> float | None:
        return self._views.forecast(submission.ticket, self._driver.clock())

    def forecast_for(self, exchange: Exchange, model: str, kind: int) -> float | None:
        """The wait that the exchange's caller would have, if it asked the model now for one more of that kind."""
        if self.pauses.holds(exchange.caller):
            return None
        request = replace(_request(exchange), kind=kind)
        target = self._target(exchange, Plan(model, None), exchange.info.options)
        return self._views.forecast_for(request, target, self._driver.clock())

    def quotas_of(self, caller: Caller) -> tuple[Account, ...]:
        return self.rules.quotas_for(caller.rights.groups, tuple(map(caller.counted_by, self.rules.keys)))

    def _target(self, exchange: Exchange, plan: Plan, options: Options) -> Target:
        runner = self._catalog.runner(plan.model, options)
        return target_for(self.rules, exchange.caller, exchange.route.name, plan, runner)

    def _usage(self, exchange: Exchange, submission: Submission) -> Usage | None:
        """None for a request that never ran, which is charged nothing."""
        if exchange.is_handed_over:  # it begins again, and the next process charges it
            return None
        attempt = exchange.attempt
        prompt_guess = self._prompt_guess(exchange, submission)
        if exchange.reply.meter:
            generates = exchange.route.kind is Kind.GENERATES and not exchange.info.only_loads
            return exchange.reply.meter.usage(attempt.is_whole, prompt_guess, generates)
        if attempt.answer:  # with an error: a request, but no tokens
            return Usage()
        has_slot = self._views.state(submission.ticket) is State.RUNNING
        return Usage(prompt_tokens=prompt_guess, estimated=True) if has_slot and attempt.may_have_run else None

    def _prompt_guess(self, exchange: Exchange, submission: Submission) -> int:
        """Ollama cuts a prompt to the context, but each input of a batch by itself."""
        if exchange.info.only_loads:
            return 0
        guess = self._views.prompt_tokens(submission.ticket)
        context = self.context(submission) or int(dict(submission.options).get("num_ctx", 0))
        may_be_batch = exchange.route.kind is Kind.EMBEDS and exchange.route.prompt != ("prompt",)
        return min(guess, context) if context and not may_be_batch else guess


def _fallback(exchange: Exchange) -> Fallback | None:
    fallback = fallback_for(exchange.route, exchange.info, exchange.settings, exchange.caller.rights)
    return None if fallback and has_fallen_back(exchange.http.headers) else fallback  # at another sidecar


def _request(exchange: Exchange) -> Request:
    return request_for(exchange.caller, exchange.info, len(exchange.body))
