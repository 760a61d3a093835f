"""Every route that Ollama has, classed by what it does."""

from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import unquote

from sidecar.protocol.apis import ANTHROPIC, OLLAMA_CHAT, OLLAMA_GENERATE, OPENAI, OPENAI_RESPONSES, Api


class Kind(Enum):
    OPEN = auto()  # needs no key: the `ollama` command's heartbeat cannot show why it was refused
    READS = auto()
    MANAGES = auto()  # changes the server, or is unknown to us and so might
    GENERATES = auto()
    EMBEDS = auto()


class Route(NamedTuple):
    name: str  # safe to log, unlike the path that was sent
    kind: Kind
    api: Api = OLLAMA_CHAT
    prompt: tuple[str, ...] = ()  # the fields that hold the prompt, in the order the model reads them
    cap: str | None = None  # the field that limits the answer's length
    native: bool = False  # streams unless told not to, and takes `options` and `keep_alive`
    multipart: bool = False
    portable: bool = False  # any OpenAI-compatible service has it
    model_fields: tuple[str, ...] = ()  # of a route that runs no model: those that name one
    lists_models: bool = False

    @property
    def runs_model(self) -> bool:
        return self.kind is Kind.GENERATES or self.kind is Kind.EMBEDS

    @property
    def names_model(self) -> bool:
        """In its body, which therefore has to be read."""
        return self.runs_model or bool(self.model_fields)


_GENERATES, _EMBEDS = Kind.GENERATES, Kind.EMBEDS
MODEL_ROUTES = {
    route.name: route
    for route in (
        Route("/api/generate", _GENERATES, OLLAMA_GENERATE, ("context", "system", "prompt"), native=True),
        Route("/api/chat", _GENERATES, OLLAMA_CHAT, ("messages",), native=True),
        Route("/api/embed", _EMBEDS, OLLAMA_CHAT, ("input",), native=True),
        Route("/api/embeddings", _EMBEDS, OLLAMA_CHAT, ("prompt",), native=True),
        Route("/v1/chat/completions", _GENERATES, OPENAI, ("messages",), "max_tokens", portable=True),
        Route("/v1/completions", _GENERATES, OPENAI, ("prompt",), "max_tokens", portable=True),
        Route("/v1/embeddings", _EMBEDS, OPENAI, ("input",)),
        Route(
            "/v1/responses", _GENERATES, OPENAI_RESPONSES, ("instructions", "input"), "max_output_tokens", portable=True
        ),
        Route("/v1/messages", _GENERATES, ANTHROPIC, ("system", "messages"), "max_tokens"),
        Route("/v1/audio/transcriptions", _GENERATES, OPENAI, multipart=True),
        Route("/v1/images/generations", _GENERATES, OPENAI, ("prompt",)),
        Route("/v1/images/edits", _GENERATES, OPENAI, ("prompt",)),
    )
}
_MODEL_OR_NAME = ("model", "name")
_OTHER_ROUTES = {
    route.name: route
    for route in (
        Route("/", Kind.OPEN),
        Route("/api/version", Kind.READS),
        Route("/api/tags", Kind.READS, lists_models=True),
        Route("/api/ps", Kind.READS, lists_models=True),
        Route("/api/show", Kind.READS, model_fields=_MODEL_OR_NAME),
        Route("/api/status", Kind.READS),
        Route("/api/me", Kind.READS),
        Route("/api/experimental/model-recommendations", Kind.READS),
        Route("/api/experimental/web_search", Kind.READS),
        Route("/api/experimental/web_fetch", Kind.READS),
        Route("/v1/models", Kind.READS, OPENAI, lists_models=True),
        Route("/v1/models/*", Kind.READS, OPENAI),
        # Ollama answers 404, which Claude Code expects; a 403 would look like a bad key.
        Route("/v1/messages/count_tokens", Kind.READS, ANTHROPIC, model_fields=("model",)),
        Route("/api/pull", Kind.MANAGES, model_fields=_MODEL_OR_NAME),
        Route("/api/push", Kind.MANAGES, model_fields=_MODEL_OR_NAME),
        Route("/api/create", Kind.MANAGES),
        Route("/api/copy", Kind.MANAGES, model_fields=("source", "destination")),
        Route("/api/delete", Kind.MANAGES, model_fields=_MODEL_OR_NAME),
        Route("/api/blobs/*", Kind.MANAGES),
        Route("/api/signout", Kind.MANAGES),
        Route("/api/user/keys/*", Kind.MANAGES),
    )
}
_READ_ONLY_METHODS = {"/v1/models", "/v1/models/*"}  # other servers delete models through these paths
PREFLIGHT = Route("(preflight)", Kind.OPEN)
UNKNOWN = Route("(unknown)", Kind.MANAGES)


def classify(method: str, raw_path: str) -> Route:
    """Ollama routes on the path decoded exactly once, so `/api%2Fchat` is a chat."""
    if method == "OPTIONS":
        return PREFLIGHT
    path = unquote(raw_path)
    if route := MODEL_ROUTES.get(path):
        return route if method == "POST" else Route(path, Kind.READS, route.api)  # Ollama answers 405
    route = _OTHER_ROUTES.get(path) or _OTHER_ROUTES.get(path.rpartition("/")[0] + "/*")
    if route and (route.name not in _READ_ONLY_METHODS or method in ("GET", "HEAD")):
        return route
    return UNKNOWN._replace(api=OPENAI) if path.startswith("/v1/") else UNKNOWN


def is_openai_url(url: str) -> bool:
    """Whether a server's URL is that of an OpenAI-compatible service, which has none of Ollama's own routes."""
    return url.endswith("/v1")
