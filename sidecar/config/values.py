"""Each kind of value that the file can hold, parsed from the text as it was typed.

A parser's ValueError says what was expected; the loader adds the line and the setting.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from math import ceil, isfinite
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from sidecar.core.request import Priority
from sidecar.protocol.hosts import host_name
from sidecar.protocol.models import parse_model, short_name
from sidecar.protocol.routes import MODEL_ROUTES

T = TypeVar("T")

OLLAMA_PORT = 11434
_LARGEST = 1e15
_LONGEST_KEEP_ALIVE = 1e9  # in nanoseconds, it still fits Go's 64 bits
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PERIODS = _SECONDS | {"sec": 1, "second": 1, "minute": 60, "hr": 3600, "hour": 3600, "day": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1 << (10 * power) for power, prefix in enumerate("kmg", 1) for suffix in ("", "b", "ib")
}
_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")


class Address(NamedTuple):
    host: str  # empty for every interface
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def reachable(self) -> "Address":
        """Where a client on this machine finds a server that listens here."""
        return Address({"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)


def _number(text: str, expected: str, accept: Callable[[float], bool]) -> float:
    try:
        number = float(text)
    except ValueError:
        hint = ", written with a decimal point and no commas" if "," in text else ""
        raise ValueError(expected + hint) from None
    if not isfinite(number) or abs(number) > _LARGEST or not accept(number):
        raise ValueError(expected)
    return number


def positive(text: str) -> float:
    return _number(text, "a number above zero, such as 0.5", lambda number: number >= 1e-9)


def price(text: str) -> float:
    return _number(text, "a price per million tokens, such as 0.42", lambda number: number >= 0)


def count(text: str) -> int:
    return int(_number(text, "a whole number, 1 or more", lambda number: number >= 1 and number.is_integer()))


def count_or_zero(text: str) -> int:
    return int(_number(text, "a whole number, 0 or more", lambda number: number >= 0 and number.is_integer()))


def status(text: str) -> int:
    return int(_number(text, "429 or a status from 500 to 599", lambda n: n == 429 or n in range(500, 600)))


def _quantity(text: str, units: dict[str, float] | dict[str, int], expected: str) -> float:
    text = text.lower()
    parts = _QUANTITY.findall(text)
    if not parts or _QUANTITY.sub("", text) or any(unit not in units for _, unit in parts):
        raise ValueError(expected)
    if len(parts) > 1 and not all(unit for _, unit in parts):
        raise ValueError(expected)
    total = sum(float(number) * units[unit] for number, unit in parts)
    if total > _LARGEST:
        raise ValueError(expected)
    return total


def duration(text: str) -> float:
    return _quantity(text, _SECONDS, "seconds, or a duration such as 90s, 5m or 1h30m")


def positive_duration(text: str) -> float:
    if not (seconds := duration(text)):
        raise ValueError("a duration above zero, such as 90s")
    return seconds


def rate(text: str) -> float:
    """In a second."""
    amount, slash, period = (part.strip() for part in text.partition("/"))
    expected = "a rate above zero, such as 10/min, or 0.5 for so many a second"
    number = _number(amount, expected, lambda number: number > 0)
    seconds = _quantity(f"1{period}" if period.isalpha() else period, _PERIODS, expected) if slash else 1.0
    if not seconds or not 1e-9 <= number / seconds <= _LARGEST:
        raise ValueError(expected)
    return number / seconds


def keep_alive(text: str) -> int:
    """Seconds, or -1 for ever, as Ollama takes it."""
    if text.lower() in ("-1", "forever"):
        return -1
    return ceil(min(_quantity(text, _SECONDS, "a duration such as 1h, or forever"), _LONGEST_KEEP_ALIVE))


def size(text: str) -> int:
    if not (number := int(_quantity(text, _BYTES, "bytes, or a size such as 64MB"))):
        raise ValueError("a size above zero, such as 64MB")
    return number


def one_of(choices: dict[str, T]) -> Callable[[str], T]:
    def parse(text: str) -> T:
        if text.lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return choices[text.lower()]

    return parse


def auto_or(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    def parse_unless_auto(text: str) -> T | None:
        try:
            return None if text.lower() == "auto" else parse(text)
        except ValueError as error:
            raise ValueError(f"auto, or {error}") from None

    return parse_unless_auto


flag = one_of({"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False})
priority = one_of({priority.name.lower(): priority for priority in Priority})
when_empty = one_of({"hold": "hold", "reject": "reject"})


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(expected)
        return text

    return parse


name = _matching(r"\w[\w .@+-]{0,63}", "a name of up to 64 letters, digits, spaces and . @ + - _")
caller_pattern = _matching(r".{1,200}", "a caller's name, or a pattern such as night*")
variable = _matching(r"[A-Za-z_][A-Za-z0-9_]{0,63}", "the name of an environment variable, not its value")
remote_model = _matching(r"[!-~]{1,200}", "a model's name")
store_url = _matching(
    r"(valkeys?|rediss?)://([\w.-]+@)?([\w.-]+|\[[0-9a-fA-F:]+\])(:([1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d))?(/\d*)?"
    r"|unix:///[^?\s]+",
    "a URL such as valkey://127.0.0.1:6379, with the password left to passwordEnv",
)


def digest(text: str) -> str:
    return _matching(r"[0-9a-f]{64}", "the 64 hex digits of a key's digest, as `keys add` writes them")(text.lower())


def limit_key(text: str) -> str:
    expected = "one of caller, ip, user_id, class_id, api_key, header:NAME"
    return _matching(r"caller|ip|user_id|class_id|api_key|header:[a-z0-9_-]+", expected)(text.lower())


def model(text: str) -> str:
    if not (canonical := parse_model(text).name):
        raise ValueError("a model's name, such as qwen3:32b")
    return canonical


def model_pattern(text: str) -> str:
    expected = "a model's name, or a pattern such as qwen3:*"
    if "*" in text:
        return short_name(_matching(r"[\w./@:+*-]{1,200}", expected)(text.lower()))
    if not (full := parse_model(text).full):
        raise ValueError(expected)
    return full


def route(text: str) -> str:
    if (path := "/" + text.strip("/")) not in MODEL_ROUTES:
        raise ValueError("a route that runs a model: " + ", ".join(MODEL_ROUTES))
    return path


def host(text: str) -> str:
    expected = "a host name such as gpu.example.com, a pattern such as *.example.com, or *"
    return _matching(r"[\w.*:-]+", expected)(host_name(text.rpartition("://")[2].rstrip("/")))


def network(text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text, strict=False)
    except ValueError:
        raise ValueError("an IP address or a network such as 10.0.0.0/8") from None


def _split_address(text: str) -> tuple[str, Address, str]:
    """Scheme, address and path, by the rules of OLLAMA_HOST, except that a bare number is a port."""
    text = text.strip().strip("\"'")
    scheme, _, rest = text.rpartition("://")
    if rest.isdigit():
        rest = f"127.0.0.1:{rest}"
    with suppress(ValueError):  # unless it is a bare IPv6 address
        rest = f"[{ip_address(rest)}]" if rest.count(":") > 1 else rest
    try:
        parts = urlsplit(f"//{rest}")
        port = {"http": 80, "https": 443}.get(scheme.lower(), OLLAMA_PORT) if parts.port is None else parts.port
        valid = re.fullmatch(r"[\w.:%-]*", parts.hostname or "") and not (parts.username or parts.query)
    except ValueError:
        valid = False
    if not text or not valid or scheme.lower() not in ("", "http", "https"):
        raise ValueError("an address such as 127.0.0.1:11434, with no password in it")
    return scheme.lower() or "http", Address(parts.hostname or "", port), parts.path.rstrip("/")


def address(text: str) -> Address:
    return _split_address(text)[1]


def url(text: str) -> str:
    scheme, where, path = _split_address(text)
    return f"{scheme}://{where.reachable}{path}"
