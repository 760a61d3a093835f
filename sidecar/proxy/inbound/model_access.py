"""Keeps a caller that has a list of models to that list."""

from urllib.parse import quote

from sidecar.protocol.models import parse_model
from sidecar.protocol.paths import decoded
from sidecar.protocol.routes import Kind
from sidecar.proxy.caller import revoked_key
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.refusal import Outcome, Refusal


def check_models(exchange: Exchange) -> None:
    """Due once the body has been read, on a route that names a model there."""
    refusal = forbidden_model(exchange)
    if refusal:
        raise refusal
    if exchange.route.multipart and exchange.caller.rights.model_lists:
        # Two readers can find two models in a form. To Ollama, the first one in the query beats them all.
        path, _, query = exchange.path.partition("?")
        exchange.path = f"{path}?model={quote(exchange.info.named_models[0], safe='')}&{query}".removesuffix("&")


def no_longer_allowed(exchange: Exchange) -> Refusal | None:
    """For a request that was let in before a reload."""
    is_revoked = exchange.caller.is_revoked(exchange.settings.auth)
    return revoked_key(exchange.http.headers) if is_revoked else forbidden_model(exchange)


def forbidden_model(exchange: Exchange) -> Refusal | None:
    rights = exchange.caller.rights
    if not rights.model_lists:
        return None
    route = exchange.route
    allowed = ", ".join(rights.model_lists[0]) or "none"
    if route.kind is Kind.MANAGES and not route.model_fields:  # such as `create`, which can give any weights any name
        return _refusal(f"a caller with a list of models ({allowed}) may not use this path")
    models = exchange.info.named_models
    if route.name == "/v1/models/*":
        models = (parse_model(decoded(exchange.path.partition("?")[0]).removeprefix("/v1/models/")).full,)
    for model in models:
        if not rights.allows(model):
            return _refusal(f"you may not use {model or 'a model that has no valid name'}; your models are: {allowed}")
    return None


def _refusal(message: str) -> Refusal:
    return Refusal(403, Outcome.FORBIDDEN, message, is_final=True)
