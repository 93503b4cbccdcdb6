"""Finds any of a set of phrases in growing text, in time linear in the new text."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple


class Match(NamedTuple):
    """A phrase that was found. Its offsets count from the start of the newest text."""

    phrase: str
    end: int

    @property
    def start(self) -> int:
        """Returns the phrase's offset, which is negative if it began earlier."""
        return self.end - len(self.phrase)


class Phrases:
    """Searches a stream of text for many phrases at once.

    The caller keeps the state of a search, which is its *partial match*: the longest
    suffix of the text so far that is a prefix of some phrase. This is Aho and
    Corasick's search, but with no automaton built, so that preparing thousands of
    phrases costs only their sorting.
    """

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = {phrase for phrase in phrases if phrase}
        self._sorted = sorted(self._phrases)
        self.first_characters = {phrase[0] for phrase in self._sorted}

        lengths_by_last_character = defaultdict(set)
        for phrase in self._sorted:
            lengths_by_last_character[phrase[-1]].add(len(phrase))
        # The lengths are sorted longest first, so that the longest phrase wins.
        self._lengths_by_last_character = {
            character: sorted(lengths, reverse=True)
            for character, lengths in lengths_by_last_character.items()
        }
        self._phrase_at_end = lru_cache(1024)(self._find_phrase_at_end)

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def advance(self, partial: str, text: str) -> tuple[str, Match | None]:
        """Continues a search from a partial match through more text.

        Returns the new partial match, and the first phrase that `text` completes.
        """
        if not partial and self.first_characters.isdisjoint(text):
            return "", None
        match = None
        for end, character in enumerate(text, start=1):
            partial += character
            while partial and not self._starts_a_phrase(partial):
                partial = partial[1:]
            if partial and match is None:
                phrase = self._phrase_at_end(partial)
                if phrase:
                    match = Match(phrase, end)
        return partial, match

    def _starts_a_phrase(self, text: str) -> bool:
        # If any phrase starts with the text, the first that sorts at or after it does.
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    def _find_phrase_at_end(self, text: str) -> str | None:
        """Returns the longest phrase with which `text` ends, if there is one."""
        for length in self._lengths_by_last_character.get(text[-1], ()):
            suffix = text[-length:]
            if suffix in self._phrases:
                return suffix
        return None
