"""What a request's headers tell about the program that sent it."""

import re
from collections.abc import Mapping
from functools import lru_cache

_PRODUCT = re.compile(r"[a-z0-9_.-]{1,24}")
_PROXY_HEADERS = ("Via", "Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Host", "X-Real-IP")
_PLACEHOLDER_KEYS = {
    "",
    "ollama",
    "ollama-local",
    "none",
    "null",
    "empty",
    "dummy",
    "unused",
    "not-needed",
    "no-key",
    "sk-no-key-required",
    "api-key",
    "your-api-key",
    "test",
    "x",
}


@lru_cache(maxsize=256)
def program(user_agent: str) -> str:
    """The family, without a version: `curl`, `ollama-python`, `openai`, `browser`."""
    product = _PRODUCT.match(user_agent.lower())
    return "unknown" if not product else "browser" if product[0] == "mozilla" else product[0]


def is_placeholder(key: str) -> bool:
    return key.lower() in _PLACEHOLDER_KEYS


def is_ollama_command(headers: Mapping[str, str]) -> bool:
    return headers.get("User-Agent", "").startswith("ollama/")


def is_codex(headers: Mapping[str, str]) -> bool:
    return any(headers.get(name, "").lower().startswith("codex") for name in ("User-Agent", "originator"))


def is_direct_node(headers: Mapping[str, str]) -> bool:
    """Node with no proxy in between: the one client for which `102 Processing` is both safe and useful."""
    agent = headers.get("User-Agent", "")
    is_node = agent in ("node", "undici") or "Node.js/" in agent or headers.get("X-Stainless-Runtime") == "node"
    # Claude Code calls its runtime node but may be running on Bun.
    return is_node and program(agent) != "claude-cli" and not came_through_proxy(headers)


def came_through_proxy(headers: Mapping[str, str]) -> bool:
    return any(name in headers for name in _PROXY_HEADERS)
