"""Every route that Ollama and llama-server have, classed by what it does, and what is made of any other."""

import re
from enum import Enum, auto
from typing import NamedTuple

from sidecar.protocol.apis import (
    ANTHROPIC,
    LLAMA_COMPLETION,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    OPENAI,
    OPENAI_RESPONSES,
    UNKNOWN_API,
    Api,
)
from sidecar.protocol.paths import decoded, tidied

_UNKNOWN_NAME = "(unknown)"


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
    loads_model: bool = False  # on a router, though it does not run it
    lists_models: bool = False

    @property
    def is_known(self) -> bool:
        return self.name != _UNKNOWN_NAME

    @property
    def runs_model(self) -> bool:
        return self.kind is Kind.GENERATES or self.kind is Kind.EMBEDS

    @property
    def names_model(self) -> bool:
        """In its body, which therefore has to be read."""
        return self.runs_model or bool(self.model_fields)


_GENERATES, _EMBEDS = Kind.GENERATES, Kind.EMBEDS
OLLAMA_MODEL_ROUTES = {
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
_INFILL = ("input_extra", "input_prefix", "input_suffix", "prompt")
MODEL_ROUTES = OLLAMA_MODEL_ROUTES | {
    route.name: route
    for route in (
        Route("/completion", _GENERATES, LLAMA_COMPLETION, ("prompt",), "max_tokens"),
        Route("/infill", _GENERATES, LLAMA_COMPLETION, _INFILL, "max_tokens"),
        Route("/embedding", _EMBEDS, UNKNOWN_API, ("content", "input")),
        Route("/v1/rerank", _EMBEDS, UNKNOWN_API, ("query", "documents", "texts")),
    )
}
_MODEL_OR_NAME = ("model", "name")
_OTHER_ROUTES = {
    route.name: route
    for route in (
        Route("/", Kind.OPEN),
        Route("/health", Kind.OPEN, OPENAI),
        Route("/props", Kind.READS, OPENAI),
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
        Route("/v1/messages/count_tokens", Kind.READS, ANTHROPIC, model_fields=("model",), loads_model=True),
        Route("/tokenize", Kind.READS, OPENAI, model_fields=("model",), loads_model=True),
        Route("/detokenize", Kind.READS, OPENAI, model_fields=("model",), loads_model=True),
        Route("/apply-template", Kind.READS, OPENAI, model_fields=("model",), loads_model=True),
        Route("/models/load", Kind.MANAGES, OPENAI, model_fields=("model",)),
        Route("/models/unload", Kind.MANAGES, OPENAI, model_fields=("model",)),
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
_ALIASES = {  # llama-server's. Each meets the limits of the route that it stands for.
    "/chat/completions": "/v1/chat/completions",
    "/responses": "/v1/responses",
    "/audio/transcriptions": "/v1/audio/transcriptions",
    "/completions": "/completion",
    "/embeddings": "/embedding",
    "/rerank": "/v1/rerank",
    "/reranking": "/v1/rerank",
    "/v1/reranking": "/v1/rerank",
    "/models": "/v1/models",
    "/v1/health": "/health",
}
_KNOWN = MODEL_ROUTES | _OTHER_ROUTES
_KNOWN |= {alias: _KNOWN[name]._replace(portable=False) for alias, name in _ALIASES.items()}
_ONLY_READ = {"/v1/models", "/v1/models/*", "/props", "/health"}  # with another method, they may change the server
PREFLIGHT = Route("(preflight)", Kind.OPEN)
UNKNOWN = Route(_UNKNOWN_NAME, Kind.MANAGES)

# A POST to an unknown path is taken to run a model, until its body turns out to have none of these.
_PROMPTS = ("messages", "prompt", "input", "inputs", "content", "contents", "text", "query", "documents", "questions")
UNKNOWN_RUN = Route(_UNKNOWN_NAME, _GENERATES, UNKNOWN_API, _PROMPTS, "max_tokens")
UNKNOWN_WITHOUT_PROMPT = Route(_UNKNOWN_NAME, Kind.MANAGES, UNKNOWN_API, model_fields=("model",))
# Anybody can add a prompt to a body. So the path has to be plain, and not speak of managing or of choosing a model.
_PLAIN_PATH = re.compile(r"(/\w[\w.-]*)+/?", re.ASCII)
_MANAGING = re.compile(
    "load|pull|push|create|copy|delete|remove|evict|start|stop|shutdown|sleep|wake|pause|resume|reset|update|abort"
    "|install|import|register|save|clear|flush|kill|switch|swap|exec|auth|login|logout"
    "|model|weight|blob|file|lora|adapter|slot|cache|props|config|setting|admin|key|user|sign|tool|proxy|rpc"
    "|upstream|engine|deployment",
    re.IGNORECASE,
)


def locate(method: str, raw_path: str, has_query: bool = False) -> tuple[Route, str]:
    """The route, and the path to send on. That is the one that was classed, so no server can tidy it into another."""
    if method == "POST" and raw_path in MODEL_ROUTES:  # the usual request
        return MODEL_ROUTES[raw_path], raw_path
    path = tidied(raw_path)
    if path.endswith("/") and _known(decoded(path[:-1])):
        path = path[:-1]
    return _classify(method, decoded(path), has_query), path


def _classify(method: str, path: str, has_query: bool) -> Route:
    if method == "OPTIONS":
        return PREFLIGHT
    route = _known(path)
    if not route:
        may_run = method == "POST" and _PLAIN_PATH.fullmatch(path) and not _MANAGING.search(path)
        return UNKNOWN_RUN if may_run else _unknown(path)
    if route.name in _ONLY_READ and method not in ("GET", "HEAD"):
        return _unknown(path)
    if route.name == "/props" and has_query:  # a router loads the model that is named there
        return _unknown(path)
    if method != "POST" and (route.runs_model or route.loads_model):  # the upstream refuses it
        return Route(route.name, Kind.READS, route.api)
    return route


def _known(path: str) -> Route | None:
    return _KNOWN.get(path) or _KNOWN.get(path.rpartition("/")[0] + "/*")


def _unknown(path: str) -> Route:
    return UNKNOWN._replace(api=OPENAI) if path.startswith("/v1/") else UNKNOWN


def is_openai_url(url: str) -> bool:
    """Whether a server's URL is that of an OpenAI-compatible service, which has none of Ollama's own routes."""
    return url.endswith("/v1")
