"""OpenAI's Responses API, which numbers its events and repeats the whole text in the closing ones."""

from itertools import count
from typing import Any

from sidecar.protocol.apis import Api
from sidecar.protocol.continuing.dialects import Counts, Dialect, Said
from sidecar.protocol.continuing.prefill import Words
from sidecar.protocol.text import Json

_THINKING = "response.reasoning_summary_text.delta"
_TEXT = "response.output_text.delta"


class OpenAIResponses(Dialect):
    text_mark = b"_text.delta\n"
    call_mark = b"response.function_call_arguments.delta\n"
    names_events = True

    def __init__(self, api: Api, said: Said, counts: Counts) -> None:
        super().__init__(api, said, counts)
        self._numbers = count(said.last["sequence_number"] + 1)
        self._thinking = said.words.thinking
        self._text = said.words.text
        self._is_thinking = not self._text
        self._has_called = False
        self._first_index = int(bool(self._thinking))  # of the items after the thinking
        self._message_id: str = said.last["item_id"] if self._text else ""

    @staticmethod
    def words_in(record: Json) -> Words:
        kind = record["type"]
        return Words(record["delta"] if kind == _THINKING else "", record["delta"] if kind == _TEXT else "")

    @staticmethod
    def ends_words(record: Json) -> bool:
        return record["type"] == "response.completed" or _is_call(record)

    def say(self, words: Words, record: Json) -> list[Json]:
        if words.thinking:
            self._thinking += words.thinking
            return [self._event(_THINKING, **self._thinking_place, delta=words.thinking)]
        events = self._end_thinking()
        if not self._text:
            self._message_id = record["item_id"]
            empty = self._message | {"status": "in_progress", "content": []}
            events.append(self._event("response.output_item.added", output_index=self._first_index, item=empty))
            events.append(self._event("response.content_part.added", **self._text_place, part=self._part))
        self._text += words.text
        return [*events, self._event(_TEXT, **self._text_place, delta=words.text, logprobs=[])]

    def rest_of(self, record: Json) -> list[Json]:
        kind = record["type"]
        if _is_call(record):
            self._has_called = True
            record["output_index"] += self._first_index
            return [*self._end_thinking(), self._event(kind, **record)]
        if kind == "response.completed":
            return [
                *self._end_thinking(),
                *self._end_text(),
                self._event(kind, response=self._whole(record["response"])),
            ]
        return [self._event(kind, **record)] if kind in ("error", "response.failed") else []

    def _end_thinking(self) -> list[Json]:
        if not self._is_thinking:
            return []
        self._is_thinking = False
        return [
            self._event("response.reasoning_summary_text.done", **self._thinking_place, text=self._thinking),
            self._event("response.output_item.done", output_index=0, item=self._reasoning),
        ]

    def _end_text(self) -> list[Json]:
        if not self._text or self._has_called:  # Ollama leaves the text open before a call
            return []
        return [
            self._event("response.output_text.done", **self._text_place, text=self._text, logprobs=[]),
            self._event("response.content_part.done", **self._text_place, part=self._part),
            self._event("response.output_item.done", output_index=self._first_index, item=self._message),
        ]

    def _whole(self, response: Json) -> Json:
        output = [self._reasoning] if self._thinking else []
        output += [item for item in response["output"] if item["type"] == "function_call"]
        output += [self._message] if self._text else []  # as in Ollama 0.33; 0.24 leaves it out after a call
        self._recount(response["usage"])
        opening = self._said.first["response"]
        return response | {name: opening.get(name) for name in ("id", "max_output_tokens")} | {"output": output}

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return fields | {"type": kind, "sequence_number": next(self._numbers)}

    @property
    def _thinking_place(self) -> Json:
        return {"item_id": self._said.last_thinking["item_id"], "output_index": 0, "summary_index": 0}

    @property
    def _text_place(self) -> Json:
        return {"item_id": self._message_id, "output_index": self._first_index, "content_index": 0}

    @property
    def _reasoning(self) -> Json:
        summary = [{"type": "summary_text", "text": self._thinking}]
        item_id = self._said.last_thinking["item_id"]
        return {"id": item_id, "type": "reasoning", "summary": summary, "encrypted_content": self._thinking}

    @property
    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}

    @property
    def _message(self) -> Json:
        message = {"id": self._message_id, "type": "message", "status": "completed", "role": "assistant"}
        return message | {"content": [self._part]}


def _is_call(record: Json) -> bool:
    is_item = record.get("item", {}).get("type") == "function_call"
    return bool(is_item or record["type"].startswith("response.function_call_arguments."))
