"""One stream's means of going on, after it has given way or its upstream has failed."""

from collections.abc import Awaitable, Callable
from functools import cached_property

from sidecar.protocol.continuing.dialects import Counts
from sidecar.protocol.continuing.prefill import Prefill
from sidecar.protocol.continuing.question import Question, most_tokens
from sidecar.protocol.continuing.transcript import Transcript
from sidecar.protocol.fields import Body
from sidecar.protocol.peek import RequestInfo
from sidecar.protocol.routes import Route
from sidecar.proxy.continuing.proofs import Proofs
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.upstream.catalog import Catalog

# Sends a body, and returns the tokens of its prompt.
CountTokens = Callable[[bytes], Awaitable[int]]


class Continuation:
    def __init__(
        self, route: Route, body: Body, info: RequestInfo, model: str, catalog: Catalog, proofs: Proofs
    ) -> None:
        self.transcript = Transcript(route, info.work.has_tools)
        self._route = route
        self._body = body
        self._model = model
        self._digest = catalog.digest(model)
        self._catalog = catalog
        self._proofs = proofs
        self._prefill: Prefill | None = None
        self._prompt_tokens = 0

    def is_possible(self, context: int) -> bool:
        """Whether it can go on from what its client has now. `context` is the length that its model is loaded with."""
        said = self.transcript.said()
        if not said or self.transcript.is_empty:
            return said is not None
        proof = self._proofs.of(self._model)
        if not proof or not proof.without_thinking or not self._question:
            return False
        if self._question.ends_with_system and not proof.after_system:
            return False
        prefill = proof.with_thinking if self._question.may_think else proof.without_thinking
        self._prefill = Prefill() if self._question.is_raw else prefill
        if not self._prefill or not said.pieces or not self._prefill.fits(said.words):
            return False
        answer_tokens = most_tokens(self._prefill.of(said.words, is_still_thinking=False).encode())
        return self._question_tokens + proof.template_tokens + answer_tokens < context

    async def next_body(self, count_tokens: CountTokens) -> Body:
        """Only the upstream knows how many tokens the text so far was. It says so in an answer of one token.

        Reading the prompt for that is not lost: it is cached for the request that follows.
        """
        self.transcript.begin_again()
        if self.transcript.is_empty:
            return self._body
        question = self._question
        prefill = self._prefill
        said = self.transcript.said()
        assert question
        assert prefill
        if not said:
            raise _cannot_go_on("too much of it had been sent")
        if self._catalog.digest(self._model) != self._digest:
            raise _cannot_go_on("its model was replaced")
        is_still_thinking = bool(prefill.tags) and not said.words.text and not self.transcript.was_thinking_cut
        so_far = prefill.of(said.words, is_still_thinking)

        self._prompt_tokens = self._prompt_tokens or await count_tokens(question.body("", 1, False))
        said_tokens = await count_tokens(question.body(so_far, 1, False)) - self._prompt_tokens
        if said_tokens < said.pieces / 2:  # Ollama has dropped the oldest messages to make room
            raise _cannot_go_on("its history no longer fits the model's context")

        variant = self._catalog.variant(self._model)
        cap = question.cap(variant.cap if variant else None)
        closing_tag = prefill.tags.closing if prefill.tags and is_still_thinking else None
        self.transcript.join(Counts(self._prompt_tokens, said_tokens, cap), closing_tag)
        return question.body(so_far, max(1, cap - said_tokens) if cap else None, True)

    @cached_property
    def _question(self) -> Question | None:
        try:
            question = Question(self._route, self._body)
            return question if question.can_be_continued else None
        except (ValueError, RecursionError):  # JSON that Go reads and we do not
            return None

    @cached_property
    def _question_tokens(self) -> int:
        return self._question.most_tokens if self._question else 0


def _cannot_go_on(cause: str) -> Refusal:
    return Refusal(502, Outcome.UPSTREAM_FAILED, f"the answer was interrupted and cannot go on, as {cause}; try again")
