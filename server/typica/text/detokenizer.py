"""Turns a reply's tokens into text, holding back what may yet be a stop string or a banned phrase.

Tokens are held and released whole. One that has been released is never taken back, but the searches
remember it: a banned phrase is found even when it starts in text that has been sent.
"""

from bisect import bisect_right
from collections.abc import Iterable
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from typica.text.parsing import Thinking
from typica.text.phrases import Phrases
from typica.text.thinking import CONTENT, Phase, first_phase, next_phase
from typica.text.vocabulary import decode_whole_characters

Tag = TypeVar("Tag")


class StopRules:
    """What a request looks for in its replies. All its choices share one."""

    def __init__(
        self,
        stops: Iterable[str] = (),
        banned: Iterable[str] = (),
        *,
        include_stop: bool = False,
        thinking: Thinking | None = None,
    ) -> None:
        self.stops = Phrases(stops)
        self.banned = Phrases(map(str.casefold, banned))
        self.include_stop = include_stop
        self.thinking = (
            thinking if self.stops else None
        )  # only stop strings tell thinking from content


class _Mark(NamedTuple):
    """All that is known at a boundary between tokens. The text has three forms, each with its own search."""

    unfinished: bytes  # the start of a character
    phase: Phase
    # As it is sent.
    length: int = 0
    stop_opening: str = ""
    # With the hidden tokens that stop strings name spelt out.
    spelt_length: int = 0
    spelt_opening: str = ""
    # As it is sent, case-folded.
    folded_length: int = 0
    ban_opening: str = ""


class _Held(NamedTuple, Generic[Tag]):
    tag: Tag
    text: str
    after: _Mark


class Stopped(NamedTuple, Generic[Tag]):
    released: list[tuple[Tag, str]]


class Banned(NamedTuple):
    """The newest token completed a banned phrase. The caller must take it back, through `keep_held`."""

    phrase: str  # case-folded
    ending: str  # the part of it that the newest token spelt
    tokens: int  # how many of the held tokens have a part in it


class Detokenizer(Generic[Tag]):
    """One reply's text. Each token comes with a tag, which is handed back when the token is released."""

    def __init__(self, rules: StopRules, unfinished: bytes = b"") -> None:
        """`unfinished` is the start of a character with which the prompt ends."""
        self._rules = rules
        self._held: list[_Held[Tag]] = []
        self._sent = _Mark(unfinished, first_phase(rules.thinking))
        self._cleared = (
            0  # how many of the held tokens are known to lie before every opening
        )
        self._is_clear = False  # whether nothing is held or open, so that a token may pass straight through

    def push(
        self, tag: Tag, data: bytes, *, spelling: str = "", may_stop: bool = True
    ) -> list[tuple[Tag, str]] | Stopped[Tag] | Banned:
        """Usually returns the tokens that are now final, each with the text that it adds.

        A hidden token has no `data`. It has a `spelling` if a stop string names it.
        """
        rules = self._rules
        before = self._held[-1].after if self._held else self._sent
        text, unfinished = decode_whole_characters(before.unfinished + data)
        folded = text.casefold()
        if (
            self._is_clear
            and not (unfinished or spelling)
            and rules.stops.initials.isdisjoint(text)
            and rules.banned.initials.isdisjoint(folded)
        ):
            return [(tag, text)]

        phase = before.phase
        spelt = text + spelling
        if rules.thinking and phase != CONTENT:
            phase, spelt = next_phase(phase, spelt, rules.thinking)
        content = spelt.removesuffix(spelling)
        stop_opening, stop = rules.stops.advance(before.stop_opening, content)
        spelt_opening, spelt_stop = rules.stops.advance(before.spelt_opening, spelt)
        ban_opening, ban = rules.banned.advance(before.ban_opening, folded)
        after = _Mark(
            unfinished,
            phase,
            before.length + len(text),
            stop_opening,
            before.spelt_length + len(text) + len(spelling),
            spelt_opening,
            before.folded_length + len(folded),
            ban_opening,
        )
        self._held.append(_Held(tag, text, after))
        self._is_clear = False

        cut = None
        if may_stop and stop:
            cut = after.length - len(content) + self._cut_in(*stop)
        elif may_stop and spelt_stop:
            cut = self._length_at(
                after.spelt_length - len(spelt) + self._cut_in(*spelt_stop)
            )
        if cut is not None:
            kept = text[: max(0, cut - before.length)]
            _, ban = rules.banned.advance(before.ban_opening, kept.casefold())
        if ban:
            start = before.folded_length + ban.end - len(ban.phrase)
            return Banned(ban.phrase, ban.phrase[-ban.end :], self._tokens_from(start))
        return (
            self._release_what_is_safe()
            if cut is None
            else Stopped(self._release_up_to(cut))
        )

    def keep_held(self, count: int) -> None:
        """Takes back all but the first `count` of the tokens that are held."""
        del self._held[count:]
        self._cleared = min(self._cleared, count)

    def finish(self) -> list[tuple[Tag, str]]:
        """Releases the rest. A character that the reply's end cuts in two is dropped."""
        return self._release(len(self._held))

    def _cut_in(self, stop: str, end: int) -> int:
        return end if self._rules.include_stop else end - len(stop)

    def _mark_before(self, index: int) -> _Mark:
        return self._held[index - 1].after if index else self._sent

    def _length_at(self, spelt_offset: int) -> int:
        """The length of the text as it is sent, at a place in its spelt form."""
        index = bisect_right(
            self._held, spelt_offset, key=attrgetter("after.spelt_length")
        )
        before = self._mark_before(index)
        if index == len(self._held):
            return before.length
        return min(
            before.length + spelt_offset - before.spelt_length,
            self._held[index].after.length,
        )

    def _tokens_from(self, folded_offset: int) -> int:
        """How many held tokens there are from the one with that character's first byte on."""
        index = bisect_right(
            self._held, folded_offset, key=attrgetter("after.folded_length")
        )
        while index and self._mark_before(index).unfinished:
            index -= 1
        return len(self._held) - index

    def _release_what_is_safe(self) -> list[tuple[Tag, str]]:
        now = self._held[-1].after
        if now.phase.name == "start":  # it may yet be content, and hold a stop string
            return []
        count = 0
        while self._cleared < len(self._held):
            mark = self._held[self._cleared].after
            if (
                mark.length > now.length - len(now.stop_opening)
                or mark.spelt_length > now.spelt_length - len(now.spelt_opening)
                or mark.folded_length > now.folded_length - len(now.ban_opening)
            ):
                break
            self._cleared += 1
            if self._may_end_at(mark):
                count = self._cleared
        released = self._release(count)
        is_open = now.stop_opening or now.spelt_opening or now.ban_opening
        self._is_clear = not self._held and not is_open and now.phase == CONTENT
        return released

    def _may_end_at(self, mark: _Mark) -> bool:
        """A banned phrase can send the reply back to there, and a stop string must not then have begun."""
        could_stop = (
            mark.stop_opening or mark.spelt_opening or mark.phase.name == "start"
        )
        return not mark.unfinished and not (could_stop and self._rules.banned)

    def _release(self, count: int) -> list[tuple[Tag, str]]:
        self._sent = self._mark_before(count)
        released = [(held.tag, held.text) for held in self._held[:count]]
        del self._held[:count]
        self._cleared = max(0, self._cleared - count)
        return released

    def _release_up_to(self, length: int) -> list[tuple[Tag, str]]:
        room = length - self._sent.length
        released = []
        for tag, text in self.finish():
            if room > 0:
                released.append((tag, text[:room]))
            room -= len(text)
        return released
