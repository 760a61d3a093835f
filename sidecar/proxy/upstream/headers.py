"""Which headers pass between a client and an upstream."""

import os

from multidict import CIMultiDict, CIMultiDictProxy, istr

Headers = CIMultiDict[str]
ReceivedHeaders = CIMultiDictProxy[str]

_HOP_BY_HOP = (
    istr("Connection"),
    istr("Proxy-Connection"),
    istr("Keep-Alive"),
    istr("Proxy-Authenticate"),
    istr("Proxy-Authorization"),
    istr("TE"),
    istr("Trailer"),
    istr("Transfer-Encoding"),
    istr("Upgrade"),
)
# Another server learns what the request says, and nothing of who sent it.
_FOR_STRANGERS = ("Content-Type", "Accept", "User-Agent", "anthropic-version", "anthropic-beta")
_SIDECAR = "1.1 ollama-sidecar-"
_FALLBACK_MARK = " (fallback)"


def end_to_end(headers: ReceivedHeaders) -> Headers:
    kept = headers.copy()
    for listed in headers.getall("Connection", ()):
        for name in listed.split(","):
            kept.popall(name.strip(), None)
    for name in _HOP_BY_HOP:
        kept.popall(name, None)
    return kept


def for_upstream(received: ReceivedHeaders, keys_are_ours: bool) -> Headers:
    headers = end_to_end(received)
    host = headers.popone("Host", "")
    headers.popall("Expect", None)
    # Ollama lets a page call its own origin. It cannot see that once Host is replaced.
    if headers.get("Origin") in (f"http://{host}", f"https://{host}"):
        del headers["Origin"]
    if keys_are_ours:
        for name in ("Authorization", "x-api-key", "Referer"):  # a page's address may hold /k/KEY/
            headers.popall(name, None)
    return headers


def for_stranger(received: ReceivedHeaders) -> Headers:
    headers = CIMultiDict((name, received[name]) for name in _FOR_STRANGERS if name in received)
    headers.extend(("Via", via) for via in _sidecars_passed(received))
    return headers


# Each sidecar adds a `Via` of its own. By it, it knows a request that comes round again.


def new_via() -> str:
    return _SIDECAR + os.urandom(4).hex()


def as_fallback(via: str) -> str:
    return via + _FALLBACK_MARK


def has_passed(received: ReceivedHeaders, via: str) -> bool:
    return "Via" in received and any(passed.startswith(via) for passed in _sidecars_passed(received))


def has_fallen_back(received: ReceivedHeaders) -> bool:
    return any(passed.endswith(_FALLBACK_MARK) for passed in _sidecars_passed(received))


def _sidecars_passed(received: ReceivedHeaders) -> list[str]:
    hops = (hop.strip() for header in received.getall("Via", ()) for hop in header.split(","))
    return [hop for hop in hops if hop.startswith(_SIDECAR)]
