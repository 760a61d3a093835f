"""What a caller may do: its key's own settings, and for the rest the first rule in `callers` that matches it."""

from collections.abc import Sequence
from typing import NamedTuple

from sidecar.config.settings import CallerRule, Key
from sidecar.core.request import Priority
from sidecar.protocol.models import model_matches
from sidecar.protocol.text import matches


class Rights(NamedTuple):
    priority: Priority = Priority.NORMAL
    weight: float = 1.0
    groups: tuple[str | None, ...] = (None,)  # it meets the limits of each; None stands for those of no group
    model_lists: tuple[tuple[str, ...], ...] = ()  # a model has to be in each

    def allows(self, model: str) -> bool:
        return all(any(model_matches(pattern, model) for pattern in patterns) for patterns in self.model_lists)

    def can_meet(self, rule: str) -> bool:
        """A limit on a model that it may not use would only give away the model's name."""
        kind, _, name = rule.partition(":")
        return kind != "model" or self.allows(name)

    def least(self, other: "Rights") -> "Rights":
        return Rights(
            max(self.priority, other.priority),
            min(self.weight, other.weight),
            tuple(dict.fromkeys(self.groups + other.groups)),
            tuple(dict.fromkeys(self.model_lists + other.model_lists)),
        )


ORDINARY = Rights()


def rights_of(rules: Sequence[CallerRule], key: Key | None, names: Sequence[str]) -> Rights:
    rule = next((rule for rule in rules if any(matches(rule.match, name) for name in names)), None)
    rights = ORDINARY
    for grant in filter(None, (rule, key)):
        rights = Rights(
            rights.priority if grant.priority is None else grant.priority,
            grant.weight or rights.weight,
            (grant.group,) if grant.group else rights.groups,
            rights.model_lists if grant.models is None else (grant.models,),
        )
    return rights
