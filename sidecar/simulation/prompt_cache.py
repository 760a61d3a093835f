"""What a loaded model remembers of earlier prompts, in both generations of Ollama's runner."""

from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

BYTES_PER_TOKEN = 4
# llama-server's own thresholds.
LEAST_SIMILARITY = 0.1  # of the new prompt, for a slot to be chosen for it
LEAST_KEPT = 0.5  # of a slot's contents, for the cache in RAM to be left alone
LEAST_REUSED = 0.25  # of an entry, for it to be copied back


class Entry(NamedTuple):
    prompt: str = ""
    answer_tokens: int = 0

    @property
    def tokens(self) -> float:
        return len(self.prompt) / BYTES_PER_TOKEN + self.answer_tokens

    def tokens_shared_with(self, prompt: str, said: int = 0) -> float:
        shared = self.prompt if prompt.startswith(self.prompt) else commonprefix([prompt, self.prompt])
        return len(shared) / BYTES_PER_TOKEN + (min(said, self.answer_tokens) if prompt == self.prompt else 0)


@dataclass(eq=False)
class Slot:
    contents: Entry = Entry()  # noqa: RUF009
    is_busy: bool = False


class Reuse(NamedTuple):
    slot: Slot
    cached_tokens: float
    saved_tokens: float = 0.0  # copied to RAM
    restored_tokens: float = 0.0  # and from it


class PromptCache:
    def __init__(self, slots: int, ram_tokens: int | None) -> None:
        """Without `ram_tokens` it is Ollama 0.24's, which has only the slots."""
        self._slots = [Slot() for _ in range(slots)]  # the one used longest ago is first
        self._ram_tokens = ram_tokens
        self._ram: list[Entry] = []  # oldest first

    def take_slot(self, prompt: str, said: int = 0) -> Reuse:
        """`said` is the tokens of an earlier answer to the prompt that come with it."""
        free = [slot for slot in self._slots if not slot.is_busy]
        slot = max(free, key=lambda slot: slot.contents.tokens_shared_with(prompt))
        shared = slot.contents.tokens_shared_with(prompt)
        if self._ram_tokens is not None and shared <= LEAST_SIMILARITY * Entry(prompt).tokens:
            slot = free[0]
            shared = slot.contents.tokens_shared_with(prompt)
        slot.is_busy = True
        self._slots.remove(slot)
        self._slots.append(slot)
        is_mostly_kept = (
            shared >= LEAST_KEPT * slot.contents.tokens and shared > LEAST_SIMILARITY * Entry(prompt).tokens
        )
        if self._ram_tokens is None or is_mostly_kept:
            return Reuse(slot, slot.contents.tokens_shared_with(prompt, said))
        saved = self._save(slot.contents, self._ram_tokens)  # first, so it may push out the entry that is wanted
        restored = self._restore(prompt, shared)
        if not restored:
            return Reuse(slot, shared, saved)
        return Reuse(slot, restored.tokens_shared_with(prompt, said), saved, restored.tokens)

    def _save(self, entry: Entry, capacity: int) -> float:
        if not entry.tokens or entry.tokens > capacity:
            return 0.0
        self._ram.append(entry)
        while sum(other.tokens for other in self._ram) > capacity:
            del self._ram[0]
        return entry.tokens

    def _restore(self, prompt: str, shared_with_slot: float) -> Entry | None:
        useful = [entry for entry in self._ram if entry.tokens_shared_with(prompt) >= LEAST_REUSED * entry.tokens]
        best = max(useful, key=lambda entry: entry.tokens_shared_with(prompt), default=None)
        if not best or best.tokens_shared_with(prompt) <= shared_with_slot:
            return None
        self._ram.remove(best)
        return best
