"""What a visitor without the admin token may know. Each field is let through by name, so a new one stays private."""

from sidecar.config.rights import Rights
from sidecar.protocol.models import parse_model
from sidecar.protocol.text import Json
from sidecar.proxy.upstream.catalog import Catalog

_SUMMARY = ("version", "uptimeSeconds", "depthHistory")
_MODEL = ("name", "slots", "size", "sizeVram", "resumable")
_REQUEST = (
    *("priority", "waitedMs", "interruptions", "wastedMs"),
    *("runningMs", "expectedMs", "state"),
    *("position", "estimatedWaitMs", "behind", "lastWaitMs"),
)


class Privacy:
    def __init__(self, rights: Rights, catalog: Catalog, shows_names: bool) -> None:
        self._rights = rights
        self._catalog = catalog
        self._shows_names = shows_names

    def summary(self, summary: Json) -> Json:
        models = [_only(model, _MODEL) for model in summary["models"] if self.model(parse_model(model["name"]).name)]
        return _only(summary, _SUMMARY) | {
            "upstream": _only(summary["upstream"], ("answers", "breaker")),
            "models": models,
        }

    def request(self, row: Json, is_own: bool) -> Json:
        """An id is its caller's own text. The name of a limit can be that of a group, or of one person."""
        shown = _only(row, _REQUEST) | {
            "isOwn": is_own,
            "id": row["id"] if is_own else None,
            "caller": row["caller"] if is_own or self._shows_names else None,
            "model": row["model"] if is_own else self.model(row["model"]),
        }
        if "reason" in row:
            shown["reason"] = row["reason"] if is_own else row["reason"].partition(" (")[0]
        return shown

    def callers(self, callers: list[Json]) -> list[Json]:
        return callers if self._shows_names else []

    def quotas(self, quotas: list[Json]) -> list[Json]:
        return [quota for quota in quotas if self._rights.can_meet(quota["rule"])]

    def model(self, name: str) -> str | None:
        """Only one that the visitor may use. The name of one that does not exist is a caller's own text."""
        return name if self._catalog.exists(name) and self._rights.allows(name) else None


def _only(fields: Json, names: tuple[str, ...]) -> Json:
    return {name: fields[name] for name in names if name in fields}
