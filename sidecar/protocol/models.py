"""Model names. Ollama accepts many spellings of each; they all come to one here."""

import re
from functools import lru_cache
from typing import NamedTuple

from sidecar.protocol.text import matches

_PART = r"[a-z0-9_][a-z0-9_.-]{0,79}"
_NAME = re.compile(
    rf"(?:(?:(?:[^/]*://)?(?P<host>[a-z0-9_][a-z0-9_.:-]{{0,349}})/)?(?P<namespace>{_PART})/)?"
    rf"(?P<model>{_PART})(?::(?P<tag>{_PART}))?"
)
_FOREIGN_NAME = re.compile(r"[a-z0-9_./@:+-]{0,199}[a-z0-9]")  # as other servers name theirs
_LONGEST_NAME = 1024


class ModelName(NamedTuple):
    name: str  # as /api/tags shows it, in lower case; empty if it is not a model's name
    cloud: bool = False

    @property
    def full(self) -> str:
        """It tells a cloud model from the local one of the same name."""
        return f"{self.name}:cloud" if self.cloud and not self.name.endswith("-cloud") else self.name


def model_matches(pattern: str, model: str) -> bool:
    return matches(pattern, model) or matches(pattern, model.removesuffix(":latest"))


def short_name(name: str) -> str:
    return name.removeprefix("registry.ollama.ai/").removeprefix("library/")


def parse_model(text: str) -> ModelName:
    text = text.strip()
    return _parse(text if len(text) <= _LONGEST_NAME else text.rpartition("://")[2][:_LONGEST_NAME])


@lru_cache(maxsize=1024)
def _parse(text: str) -> ModelName:
    text = text.lower()
    base, colon, suffix = text.rpartition(":")
    suffix = suffix.strip()
    cloud = bool(colon) and (suffix == "cloud" or (suffix.endswith("-cloud") and "/" not in suffix))
    if colon and suffix in ("cloud", "local"):
        text = base
    if not (match := _NAME.fullmatch(text)):
        return ModelName(text if _FOREIGN_NAME.fullmatch(text) else "")
    host, namespace = match["host"] or "registry.ollama.ai", match["namespace"] or "library"
    return ModelName(short_name(f"{host}/{namespace}/{match['model']}:{match['tag'] or 'latest'}"), cloud)
