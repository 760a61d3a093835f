"""The models of an upstream that is not Ollama, as OpenAI's list shows them, with what llama-server adds to it."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from sidecar.protocol.models import parse_model
from sidecar.protocol.peek import RequestInfo
from sidecar.proxy.upstream.client import Upstream

_IN_MEMORY = ("loading", "loaded", "sleeping")


class _Offer(msgspec.Struct):
    id: str
    aliases: list[str] | None = None
    owned_by: object = None
    status: object = None

    @property
    def name(self) -> str:
        return parse_model(self.id).name

    @property
    def state(self) -> object:
        """Only a router tells it."""
        return self.status.get("value") if isinstance(self.status, dict) else None


class _List(msgspec.Struct):
    data: list[_Offer] = []


class _Properties(msgspec.Struct):
    max_instances: int = 1  # 0 is any number


class Offers:
    def __init__(self, offers: Sequence[_Offer] = (), most_loaded: int | None = None) -> None:
        aliases = {parse_model(alias).name: offer.name for offer in offers for alias in offer.aliases or ()}
        self.names = aliases | {offer.name: offer.name for offer in offers}  # each with the model that it stands for
        self.loaded = [offer.name for offer in offers if offer.state in _IN_MEMORY]
        # None unless it is a router, which loads models on demand, and kills one to make room, busy or not.
        self.most_loaded = None if most_loaded is None else max(most_loaded, len(self.loaded))
        # A llama-server with one model runs that, whichever is asked for.
        ignores_names = len(offers) == 1 and offers[0].owned_by == "llamacpp" and not offers[0].state
        self._only = offers[0].name if ignores_names else None

    @property
    def is_router(self) -> bool:
        return self.most_loaded is not None

    def model_for(self, name: str) -> str:
        return self.names.get(name, name) if self._only is None else self._only

    def as_run(self, info: RequestInfo) -> RequestInfo:
        """With the models that would really run, since limits, lists and guards are about those."""
        if not self.names:
            return info
        named_models = tuple(map(self.model_for, info.named_models))
        return replace(info, model=self.model_for(info.model), named_models=named_models, is_cloud=False)


async def ask_offers(upstream: Upstream) -> Offers | None:
    listing = await upstream.query("/v1/models", _List)
    if not listing:
        return None
    if not any(offer.state for offer in listing.data):
        return Offers(listing.data)
    properties = await upstream.query("/props", _Properties) or _Properties()
    return Offers(listing.data, properties.max_instances or len(listing.data))
