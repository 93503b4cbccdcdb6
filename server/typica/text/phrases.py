"""Finds any of a set of phrases in text that is still growing, in time linear in the new text."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple


class Match(NamedTuple):
    phrase: str
    end: int  # in the text that was fed


class Phrases:
    """Aho and Corasick's search, with no automaton built: thousands of phrases cost only their sorting.

    The state of a search is its *opening*: the longest ending of the text so far that starts some phrase.
    """

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = set(filter(None, phrases))
        self._sorted = sorted(self._phrases)
        self.initials = {phrase[0] for phrase in self._sorted}
        lengths = defaultdict(set)
        for phrase in self._sorted:
            lengths[phrase[-1]].add(len(phrase))
        self._lengths_by_final = {
            final: sorted(some, reverse=True) for final, some in lengths.items()
        }
        self._completed_by = lru_cache(1024)(self._longest_ending)

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def advance(self, opening: str, text: str) -> tuple[str, Match | None]:
        """The opening after `text`, and the first phrase that `text` completes."""
        if not opening and self.initials.isdisjoint(text):
            return "", None
        match = None
        for end, character in enumerate(text, 1):
            opening += character
            while opening and not self._starts_a_phrase(opening):
                opening = opening[1:]
            if opening and match is None and (phrase := self._completed_by(opening)):
                match = Match(phrase, end)
        return opening, match

    def _starts_a_phrase(self, text: str) -> bool:
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    def _longest_ending(self, opening: str) -> str | None:
        endings = (
            opening[-length:] for length in self._lengths_by_final.get(opening[-1], ())
        )
        return next((ending for ending in endings if ending in self._phrases), None)
