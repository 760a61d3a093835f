"""The simulated model's answers, in the shape of each API."""

from typing import Any

import msgspec

from sidecar.protocol.text import Json
from sidecar.simulation.engine import Job


def word(index: int) -> str:
    """Each is one token. Lines are indented, as in code."""
    return f"w{index}\n  " if index % 32 == 31 else f"w{index} "


def text(tokens: int, said: int = 0) -> str:
    return "".join(map(word, range(said, said + tokens)))


def split_answer(prompt: str) -> tuple[str, int]:
    """A prompt without the model's own words at its end, and how many those are."""
    start = prompt.rfind(word(0))
    said = prompt.count("w", start) if start >= 0 else 0
    return (prompt[:start], said) if said and prompt[start:] == text(said) else (prompt, 0)


def _line(record: Json) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def _data(record: Json) -> bytes:
    return b"data: " + _line(record) + b"\n"


def _event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + _data({"type": kind, **fields})


class Ollama:
    """/api/chat, /api/generate and the two embedding routes."""

    def __init__(self, path: str, body: Json, job: Job) -> None:
        self.path, self.body, self.job = path, body, job

    def opening(self) -> bytes:
        return b""

    def piece(self, words: str) -> bytes:
        return _line(self._record(words) | {"done": False})

    def closing(self) -> bytes:
        return _line(self.whole() | self._record(""))

    def whole(self) -> Json:
        job = self.job
        load = {"load_duration": int(job.load_seconds * 1e9), "prompt_eval_count": job.prompt_tokens}
        if self.path == "/api/embeddings":
            return {"embedding": [0.25] * 8}
        if self.path == "/api/embed":
            return {"model": job.model, "embeddings": [[0.25] * 8], **load}
        return self._record(text(job.tokens, job.said)) | {
            "done": True,
            "done_reason": "length" if "num_predict" in (self.body.get("options") or {}) else "stop",
            **load,
            "prompt_eval_duration": int(job.prompt_seconds * 1e9),
            "eval_count": job.tokens,
            "eval_duration": int(job.output_seconds * 1e9),
        }

    def _record(self, words: str) -> Json:
        said = {"message": {"role": "assistant", "content": words}} if self.path == "/api/chat" else {"response": words}
        return {"model": self.job.model, "created_at": "2027-01-01T00:00:00Z", **said}


class OpenAI(Ollama):
    """Chat completions, completions and embeddings."""

    def piece(self, words: str) -> bytes:
        return _data(self._choice("delta", words, None))

    def closing(self) -> bytes:
        wants_usage = (self.body.get("stream_options") or {}).get("include_usage")
        usage = _data(self.whole() | {"object": "chat.completion.chunk", "choices": []}) if wants_usage else b""
        return _data(self._choice("delta", "", "stop")) + usage + b"data: [DONE]\n\n"

    def whole(self) -> Json:
        job = self.job
        usage = {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens + job.tokens}
        if self.path == "/v1/embeddings":
            vectors = [{"object": "embedding", "embedding": [0.25] * 8, "index": 0}]
            return {"object": "list", "data": vectors, "model": job.model, "usage": usage}
        return self._choice("message", text(job.tokens, job.said), "stop") | {
            "usage": usage | {"completion_tokens": job.tokens}
        }

    def _choice(self, field: str, words: str, reason: str | None) -> Json:
        said = {"text": words} if self.path == "/v1/completions" else {field: {"role": "assistant", "content": words}}
        kind = "chat.completion.chunk" if field == "delta" else "chat.completion"
        choice = {"index": 0, **said, "finish_reason": reason}
        return {"id": "chatcmpl-1", "object": kind, "created": 1, "model": self.job.model, "choices": [choice]}


class Responses(Ollama):
    def opening(self) -> bytes:
        empty: Json = self.whole() | {"status": "in_progress", "output": [], "usage": None}
        item = self.whole()["output"][0] | {"content": []}
        part = {"type": "output_text", "text": "", "annotations": []}
        return (
            _event("response.created", response=empty)
            + _event("response.output_item.added", output_index=0, item=item)
            + _event("response.content_part.added", item_id="msg_1", output_index=0, content_index=0, part=part)
        )

    def piece(self, words: str) -> bytes:
        place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
        return _event("response.output_text.delta", **place, delta=words, logprobs=[], sequence_number=0)

    def closing(self) -> bytes:
        return _event("response.completed", response=self.whole())

    def whole(self) -> Json:
        job = self.job
        content = [{"type": "output_text", "text": text(job.tokens, job.said), "annotations": []}]
        output = [{"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": content}]
        usage = {"input_tokens": job.prompt_tokens, "output_tokens": job.tokens}
        return {
            "id": "resp_1",
            "object": "response",
            "status": "completed",
            "model": job.model,
            "output": output,
            "usage": usage,
        }


class Anthropic(Ollama):
    def opening(self) -> bytes:
        empty: Json = self.whole() | {
            "content": [],
            "stop_reason": None,
            "usage": {"input_tokens": 1, "output_tokens": 0},
        }
        block = {"type": "text", "text": ""}
        return _event("message_start", message=empty) + _event("content_block_start", index=0, content_block=block)

    def piece(self, words: str) -> bytes:
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": words})

    def closing(self) -> bytes:
        delta = _event("message_delta", delta={"stop_reason": "end_turn"}, usage=self.whole()["usage"])
        return _event("content_block_stop", index=0) + delta + _event("message_stop")

    def whole(self) -> Json:
        job = self.job
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": job.model,
            "content": [{"type": "text", "text": text(job.tokens, job.said)}],
            "stop_reason": "end_turn",
            "usage": {"input_tokens": job.prompt_tokens, "output_tokens": job.tokens},
        }


def shape_of(path: str) -> type[Ollama]:
    if path.startswith("/api/"):
        return Ollama
    return {"/v1/responses": Responses, "/v1/messages": Anthropic}.get(path, OpenAI)
