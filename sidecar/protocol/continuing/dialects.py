"""How each API says a piece of an answer. A dialect carries on one stream from the last text that its client has."""

from typing import ClassVar, NamedTuple

from sidecar.protocol.apis import Api
from sidecar.protocol.continuing.prefill import Words
from sidecar.protocol.text import Json


class Said(NamedTuple):
    """What the client has been sent."""

    words: Words
    pieces: int  # records with words in them
    first: Json  # of all its records
    last: Json  # of those with words
    last_thinking: Json


class Counts(NamedTuple):
    """The tokens of the answer, as if it had not been interrupted."""

    prompt: int
    said: int  # before this continuation
    cap: int | None

    def output(self, since: int) -> int:
        return min(self.said + since, self.cap or self.said + since)


class Dialect:
    text_mark: ClassVar[bytes]  # in every record with words, and in no opening or closing one
    call_mark: ClassVar[bytes | None] = None  # where the API's `call` does not tell every call from text
    names_events: ClassVar[bool] = False

    def __init__(self, api: Api, said: Said, counts: Counts) -> None:
        self._api = api
        self._said = said
        self._counts = counts

    @staticmethod
    def words_in(record: Json) -> Words:
        raise NotImplementedError

    @staticmethod
    def ends_words(record: Json) -> bool:
        """Whether it begins a tool call, or the close."""
        raise NotImplementedError

    def say(self, words: Words, record: Json) -> list[Json]:
        """The words, which are either thinking or text, in the place of those that came in the record."""
        raise NotImplementedError

    def rest_of(self, record: Json) -> list[Json]:
        """Whatever else the client is to have of a record."""
        raise NotImplementedError

    def _recount(self, usage: Json) -> None:
        prompt = self._counts.prompt
        names = self._api.counts[0]
        output = self._counts.output(usage.get(names.output.decode(), 0))
        usage |= {names.prompt.decode(): prompt, names.output.decode(): output}
        replaced = {"total_tokens": prompt + output} | {name.decode(): 0 for name in names.cached}
        usage |= {name: count for name, count in replaced.items() if name in usage}
        for part in (usage, usage.get("prompt_tokens_details") or {}, usage.get("input_tokens_details") or {}):
            part |= {
                name: min(part[name], prompt) for name in part.keys() & {"cached_tokens", "prompt_eval_cached_count"}
            }


class OllamaGenerate(Dialect):
    text_mark = b'"done":false'
    _TEXT = "response"

    @staticmethod
    def words_in(record: Json) -> Words:
        return Words(record.get("thinking", ""), record.get("response", ""))

    @staticmethod
    def ends_words(record: Json) -> bool:
        return bool(record.get("done") or record.get("message", {}).get("tool_calls"))

    def say(self, words: Words, record: Json) -> list[Json]:
        return [{"model": record["model"], "created_at": record["created_at"], **self._holding(words), "done": False}]

    def rest_of(self, record: Json) -> list[Json]:
        if not self.ends_words(record):
            return [record] if "error" in record else []
        part = record.get("message", record)
        part[self._TEXT] = ""
        part.pop("thinking", None)
        if record["done"]:
            since = record.get("eval_count", 0)
            self._recount(record)
            # Clients divide the count by the duration, so the tokens before the pause are given the same pace.
            earlier = record.get("eval_duration", 0) * (record["eval_count"] - since) // max(1, since)
            record |= {name: record[name] + earlier for name in record.keys() & {"eval_duration", "total_duration"}}
        return [record]

    def _holding(self, words: Words) -> Json:
        return {self._TEXT: words.text} | ({"thinking": words.thinking} if words.thinking else {})


class OllamaChat(OllamaGenerate):
    _TEXT = "content"

    @staticmethod
    def words_in(record: Json) -> Words:
        message = record.get("message", {})
        return Words(message.get("thinking", ""), message.get("content", ""))

    def _holding(self, words: Words) -> Json:
        return {"message": {"role": "assistant", **super()._holding(words)}}


class OpenAIChat(Dialect):
    text_mark = b'"finish_reason":null'

    @staticmethod
    def words_in(record: Json) -> Words:
        delta = _choice(record).get("delta", {})
        return Words(delta.get("reasoning") or "", delta.get("content") or "")

    @staticmethod
    def ends_words(record: Json) -> bool:
        return bool(_choice(record).get("finish_reason") or _choice(record).get("delta", {}).get("tool_calls"))

    def say(self, words: Words, record: Json) -> list[Json]:
        delta = {"content": words.text} | ({"reasoning": words.thinking} if words.thinking else {})
        return [self._said.last | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}]

    def rest_of(self, record: Json) -> list[Json]:
        if record.get("usage"):
            self._recount(record["usage"])
        elif not self.ends_words(record):
            return [record] if "error" in record else []
        delta = _choice(record).get("delta", {})
        delta.pop("role", None)
        delta.pop("reasoning", None)
        if delta.get("content"):
            delta["content"] = ""
        return [record | {"id": self._said.last["id"], "created": self._said.last["created"]}]


class Anthropic(Dialect):
    text_mark = b"event: content_block_delta\n"
    names_events = True

    def __init__(self, api: Api, said: Said, counts: Counts) -> None:
        super().__init__(api, said, counts)
        self._index: int = said.last["index"]
        self._open: str | None = "text" if said.words.text else "thinking"  # the type of the block at that index

    @staticmethod
    def words_in(record: Json) -> Words:
        delta = record.get("delta", {})
        return Words(delta.get("thinking", ""), delta.get("text", ""))

    @staticmethod
    def ends_words(record: Json) -> bool:
        return bool(record["type"] == "message_delta" or record.get("content_block", {}).get("type") == "tool_use")

    def say(self, words: Words, record: Json) -> list[Json]:
        kind = "text" if words.text else "thinking"
        opening = [] if kind == self._open else self._begin({"type": kind, kind: ""})
        delta = {"type": f"{kind}_delta", kind: words.text or words.thinking}
        return [*opening, {"type": "content_block_delta", "index": self._index, "delta": delta}]

    def rest_of(self, record: Json) -> list[Json]:
        match record:
            case {"content_block": {"type": "tool_use"}}:
                return self._begin(record["content_block"])
            case {"delta": {"type": "input_json_delta"}}:
                return [record | {"index": self._index}]
            case {"type": "content_block_stop"} if self._open == "tool_use":
                return self._end()
            case {"type": "message_delta"}:
                self._recount(record["usage"])
                return [*self._end(), record]
            case {"type": "message_stop" | "error"}:
                return [record]
        return []

    def _begin(self, block: Json) -> list[Json]:
        closing = self._end()
        self._index += 1
        self._open = block["type"]
        return [*closing, {"type": "content_block_start", "index": self._index, "content_block": block}]

    def _end(self) -> list[Json]:
        closing = [{"type": "content_block_stop", "index": self._index}] if self._open else []
        self._open = None
        return closing


def _choice(record: Json) -> Json:
    return record["choices"][0] if record.get("choices") else {}
