"""Finds any of a set of phrases in text that is still growing."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple


class Search(NamedTuple):
    match: tuple[int, int] | None  # the start and end of the first phrase to be completed
    safe: int  # no phrase can start before this, whatever follows


class Phrases:
    """Kept sorted, so that thousands cost little more than one."""

    def __init__(self, phrases: Iterable[str], *, ignore_case: bool = False) -> None:
        self._fold = str.casefold if ignore_case else str
        self._sorted = sorted({self._fold(phrase) for phrase in phrases if phrase})
        self._initials = {phrase[0] for phrase in self._sorted}

    def may_start_in(self, text: str) -> bool:
        return not self._initials.isdisjoint(self._fold(text))

    def search(self, text: str, searched: int) -> Search:
        """Looks for phrases that end after the first `searched` characters."""
        starts = list(range(searched)) if self._sorted else []
        for end in range(searched + 1, len(text) + 1 if self._sorted else 0):
            alive: list[int] = []
            for start in (*starts, end - 1):
                fragment = self._fold(text[start:end])
                index = bisect_left(self._sorted, fragment)
                if index < len(self._sorted) and self._sorted[index].startswith(fragment):
                    if self._sorted[index] == fragment:
                        return Search((start, end), alive[0] if alive else start)
                    alive.append(start)
            starts = alive
        return Search(None, starts[0] if starts else len(text))
