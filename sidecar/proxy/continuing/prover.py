"""Finds out whether a model goes on from a text as if it had just written it.

Two things can silently be wrong. Its template may close a last assistant message, and open another. And its file may
name the wrong tokenizer, so that text is read back as other tokens than were written, which changes indentation.
"""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from sidecar.protocol.continuing.prefill import Prefill, ThinkingTags, Words
from sidecar.protocol.continuing.question import most_tokens
from sidecar.protocol.text import Json
from sidecar.proxy.refusal import Refusal

# Sends the model a path and a body, and returns its whole answer.
Ask = Callable[[str, Json], Awaitable[Json]]

_QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
_AFTER_A_TOOL = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What time is it?"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]},
    {"role": "tool", "content": "Noon"},
]
_LAST_SYSTEM = {"role": "system", "content": "Be polite."}
_TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}]
_BEGINNING = "It is so:\n\n  - first, \n"  # some templates trim white space
_THOUGHT = "Let me see."
_INDENTED = 'A nested JSON object, indented with two spaces:\n\n```json\n{\n  "user": {\n    "name":'
_TEXT_TOKENS = 40
_THINKING_TOKENS = 12
_TAG_TOKENS = 6
PROOF_TOKENS = _TEXT_TOKENS + _THINKING_TOKENS + 2 * _TAG_TOKENS


class Disproved(Exception):
    """Its message says why, for the operator."""


class Proof(NamedTuple):
    """How a model can be continued. Where it cannot, there is a reason instead."""

    without_thinking: Prefill | None = None
    with_thinking: Prefill | None = None
    template_tokens: int = 0  # at most, of what it adds to a prompt
    after_system: bool = False  # it can also go on where a system message comes last
    reason: str = ""


class Prover:
    def __init__(self, ask: Ask, capabilities: frozenset[str]) -> None:
        self._ask = ask
        self._can_think = "thinking" in capabilities
        self._is_open_after_system = True  # in every check so far
        self._histories: list[Json] = [{"messages": _QUESTION}]
        if "tools" in capabilities:
            self._histories.append({"messages": _AFTER_A_TOOL, "tools": _TOOLS})

    async def prove_template(self) -> Proof:
        """The part that takes no slot. It is no proof until `prove_tokens` has had it."""
        without_thinking = await self._opener(thinks=False)
        longest = await self._render(self._histories[-1], thinks=False)
        return Proof(Prefill(without_thinking), None, most_tokens(longest.encode()))

    async def prove_tokens(self, proof: Proof) -> Proof:
        written = await self._complete(_INDENTED, _TEXT_TOKENS)
        if "\n " not in written["response"] and "\n\t" not in written["response"]:
            raise Disproved("it did not write the indented text by which its tokenizer is checked")
        _check_tokens(written, await self._complete(_INDENTED + written["response"], 1))
        try:
            with_thinking = await self._prove_thinking() if self._can_think else proof.without_thinking
            proof = proof._replace(with_thinking=with_thinking)
        except Disproved as error:
            proof = proof._replace(reason=f"with thinking on, {error}")
        return proof._replace(after_system=self._is_open_after_system)

    async def _prove_thinking(self) -> Prefill:
        opener = await self._opener(thinks=True)
        written = await self._chat(_QUESTION, _THINKING_TOKENS)
        words = Words(written["message"].get("thinking", ""), written["message"]["content"])
        if not words.thinking:
            return Prefill(opener)
        prefill = Prefill(tags=await self._tags(opener))
        so_far = prefill.of(words, is_still_thinking=not words.text)
        for beginning in (so_far, prefill.of(Words(_THOUGHT, _BEGINNING), is_still_thinking=False)):
            await self._check_template(opener, beginning, thinks=True)
        continued = await self._chat([*_QUESTION, _answer(so_far)], 1)
        if continued["message"].get("thinking"):
            raise Disproved("Ollama's parser for it does not expect a thought that has begun")
        _check_tokens(written, continued)
        return prefill

    async def _tags(self, opener: str) -> ThinkingTags:
        """The template has the tags, and the model shows what white space it puts after them."""
        prompt = (await self._render(self._histories[0], thinks=True)).removesuffix(opener)
        rendered = await self._render(self._histories[0], True, _answer(_BEGINNING) | {"thinking": _THOUGHT})
        parts = (re.escape(prompt), re.escape(_THOUGHT), re.escape(_BEGINNING))
        tags = re.fullmatch(r"{}\s*(\S+)\s*{}\s*(\S+)\s*{}".format(*parts), rendered)
        if not tags:
            raise Disproved("its template has no pair of tags for thinking")
        beginning = opener + (await self._complete(prompt + opener, _TAG_TOKENS))["response"]
        opening = re.match(rf"\s*{re.escape(tags[1])}\s*(?=\S)", beginning)
        if not opening:
            raise Disproved("it does not begin to think with its template's tag")
        after = (await self._complete(f"{prompt}{opening[0]}{_THOUGHT}\n{tags[2]}", _TAG_TOKENS // 2))["response"]
        return ThinkingTags(opening[0], tags[2], after.removesuffix(after.lstrip()))

    async def _opener(self, thinks: bool) -> str:
        new_turn = await self._render(self._histories[0], thinks)
        begun_turn = await self._render(self._histories[0], thinks, _answer(_BEGINNING))
        opener = new_turn[len(begun_turn) - len(_BEGINNING) :]
        await self._check_template(opener, opener + _BEGINNING, thinks)
        return opener

    async def _check_template(self, opener: str, prefill: str, thinks: bool) -> None:
        for history in self._histories:
            if not await self._is_open(history, opener, prefill, thinks):
                raise Disproved("its chat template cannot go on with an answer that has begun")
            with_system = history | {"messages": [*history["messages"], _LAST_SYSTEM]}
            try:
                self._is_open_after_system &= await self._is_open(with_system, opener, prefill, thinks)
            except Refusal:  # some templates allow a system message only at the beginning
                self._is_open_after_system = False

    async def _is_open(self, history: Json, opener: str, prefill: str, thinks: bool) -> bool:
        new_turn = await self._render(history, thinks)
        begun_turn = await self._render(history, thinks, _answer(prefill))
        return new_turn.endswith(opener) and begun_turn == new_turn.removesuffix(opener) + prefill

    async def _render(self, history: Json, thinks: bool, *more: Json) -> str:
        body = history | {"messages": [*history["messages"], *more], "_debug_render_only": True}
        answer = await self._ask("/api/chat", body | self._settings(1, thinks))
        if "_debug_info" not in answer:
            raise Disproved("the upstream does not show its prompts")
        return str(answer["_debug_info"]["rendered_template"])

    def _chat(self, messages: list[Json], tokens: int) -> Awaitable[Json]:
        return self._ask("/api/chat", {"messages": messages} | self._settings(tokens, thinks=True))

    def _complete(self, prompt: str, tokens: int) -> Awaitable[Json]:
        return self._ask("/api/generate", {"prompt": prompt, "raw": True} | self._settings(tokens, thinks=False))

    def _settings(self, tokens: int, thinks: bool) -> Json:
        options = {"num_predict": tokens, "temperature": 0, "repeat_penalty": 1}
        return {"options": options, "stream": False} | ({"think": thinks} if self._can_think else {})


def _answer(text: str) -> Json:
    return {"role": "assistant", "content": text}


def _check_tokens(written: Json, read_back: Json) -> None:
    stop_tokens = written["done_reason"] == "stop"
    if read_back["prompt_eval_count"] != written["prompt_eval_count"] + written["eval_count"] - stop_tokens:
        raise Disproved("its text does not read back as the tokens that it wrote")
