"""The answer so far as the model wrote it, which is what it has to be given to go on.

Ollama takes the tags, and the white space after them, out of a model's thinking. They are put back here. It does not
know that a continuation begins inside them, and so labels all of that as the answer. It is split again here.
"""

from typing import NamedTuple


class Words(NamedTuple):
    thinking: str = ""
    text: str = ""


class ThinkingTags(NamedTuple):
    opening: str  # with the white space that the model writes around it
    closing: str
    gap: str  # the white space that the model writes after the closing tag


class Prefill(NamedTuple):
    """How to write an answer's beginning for one model, with thinking either on or off."""

    opener: str = ""  # what the template puts only before a new answer, such as an empty pair of tags
    tags: ThinkingTags | None = None  # if it thinks, and then they include the opener

    def fits(self, words: Words) -> bool:
        """A model that usually thinks, and showed none of it, may have written tags that Ollama took out."""
        return bool(words.thinking) == bool(self.tags)

    def of(self, words: Words, is_still_thinking: bool) -> str:
        if not self.tags:
            return self.opener + words.text
        thinking = self.tags.opening + words.thinking
        return thinking if is_still_thinking else thinking + self.tags.closing + self.tags.gap + words.text


class Splitter:
    """Tells thinking from text in a continuation, as Ollama would have."""

    def __init__(self, closing_tag: str | None) -> None:
        """`closing_tag` is None if the thinking was over before."""
        self.is_thinking = closing_tag is not None
        self._tag = closing_tag or ""
        self._is_in_gap = self.is_thinking
        self._maybe_tag = ""

    def split(self, piece: str) -> Words:
        thinking = ""
        if self.is_thinking:
            thinking, tag, piece = (self._maybe_tag + piece).partition(self._tag)
            if not tag:
                return Words(self._without_beginning_of_tag(thinking))
            self.is_thinking = False
        if self._is_in_gap:
            piece = piece.lstrip()
            self._is_in_gap = not piece
        return Words(thinking, piece)

    def _without_beginning_of_tag(self, thinking: str) -> str:
        beginnings = (self._tag[:length] for length in range(len(self._tag), 0, -1))
        self._maybe_tag = next(filter(thinking.endswith, beginnings), "")
        return thinking.removesuffix(self._maybe_tag)
