"""How a caller's request is put to the scheduler. The proxy and the replay both do it this way."""

from sidecar.config.rules import Rulebook
from sidecar.core.request import Request, Runner, Target
from sidecar.protocol.peek import RequestInfo
from sidecar.proxy.caller import Caller
from sidecar.proxy.plan import Plan


def request_for(caller: Caller, info: RequestInfo, size: int) -> Request:
    return Request(
        caller=caller.id,
        work=info.work,
        size=size,
        priority=caller.priority,
        weight=caller.rights.weight,
        streams=info.streams,
        unloads=info.unloads,
        kind=info.kind,
        caller_name=caller.name,
    )


def target_for(rules: Rulebook, caller: Caller, route: str, plan: Plan, runner: Runner) -> Target:
    """`runner` is that of the plan's model, if it were to run here."""
    names = tuple(map(caller.counted_by, rules.keys))
    accounts = rules.accounts_for(caller.rights.groups, plan.model, route, names)
    return Target(None if plan.is_elsewhere else runner, accounts.buckets, accounts.quotas, plan.offer, plan.server)
