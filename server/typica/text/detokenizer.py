"""Turns a reply's tokens into text, and looks for stop strings and banned phrases.

A token is *held* while it may yet prove to be part of either, and is then *released* to
be sent. Tokens are held and released whole. A released token is never taken back, but
the searches remember it, so a banned phrase is found even if its start has been sent.

A *hidden* token, such as a special token, adds nothing to the text that is sent. A stop
string may still name it, by its *spelling*. So the reply has three forms, and each has
a search of its own:

- The *visible* text is what is sent. It is searched for stop strings.
- The *spelled* text also has those spellings. It is searched for stop strings too.
- The *folded* text is the visible text, case-folded. It is searched for banned phrases.

A search's *partial match* is the end of its text that may yet grow into a phrase.
"""

from bisect import bisect_right
from collections.abc import Iterable
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from typica.text.parsing import ThinkingTags
from typica.text.phrases import Match, Phrases
from typica.text.thinking import CONTENT, Phase, first_phase, next_phase
from typica.text.vocabulary import decode_whole_characters

Tag = TypeVar("Tag")


class StopRules:
    """Holds the stop strings and banned phrases of a request, for all its choices."""

    def __init__(
        self,
        stops: Iterable[str] = (),
        banned: Iterable[str] = (),
        *,
        include_stop: bool = False,
        thinking: ThinkingTags | None = None,
    ) -> None:
        self.stops = Phrases(stops)
        self.banned = Phrases(map(str.casefold, banned))
        self.include_stop = include_stop
        # Stop strings do not apply to thinking. Nothing else needs to track it.
        self.thinking = thinking if self.stops else None


class _State(NamedTuple):
    """Holds the state of the decoding and of the searches, between two tokens.

    Only the differences between lengths have meaning, since tokens that take the fast
    path are not counted.
    """

    unfinished: bytes  # the first bytes of a character that is not yet complete
    phase: Phase
    visible_length: int = 0
    visible_partial: str = ""
    spelled_length: int = 0
    spelled_partial: str = ""
    folded_length: int = 0
    folded_partial: str = ""


class _HeldToken(NamedTuple, Generic[Tag]):
    tag: Tag
    text: str
    state_after: _State


class Stopped(NamedTuple, Generic[Tag]):
    """The newest token completed a stop string, which ends the reply."""

    released: list[tuple[Tag, str]]  # the last tokens, each with the text that it adds


class Banned(NamedTuple):
    """The newest token completed a banned phrase.

    The caller must take that token back, with `Detokenizer.keep_held`.
    """

    phrase: str  # case-folded
    ending: str  # the part of the phrase that the newest token added
    tokens: int  # how many of the held tokens have a part in the phrase


class Detokenizer(Generic[Tag]):
    """Decodes one reply a token at a time, and says which text is safe to send.

    Each token comes with a *tag*, which is any value of the caller's. The tag is handed
    back when the token is released.
    """

    def __init__(self, rules: StopRules, unfinished: bytes = b"") -> None:
        """`unfinished` is the start of a character with which the prompt ends."""
        self._rules = rules
        self._held: list[_HeldToken[Tag]] = []
        # This is the state after the last token that was released.
        self._released_state = _State(unfinished, first_phase(rules.thinking))
        # This many held tokens are known to lie before every partial match.
        self._cleared_count = 0
        # The reply is idle in its content, with no held token and no partial match.
        self._is_idle = False

    def push(
        self, tag: Tag, data: bytes, *, spelling: str = "", may_stop: bool = True
    ) -> list[tuple[Tag, str]] | Stopped[Tag] | Banned:
        """Adds a token, and returns the tag and text of each token that is released.

        If the token completes a stop string or a banned phrase, the result is `Stopped`
        or `Banned`. Without `may_stop`, a stop string that it completes is ignored.

        A hidden token has no `data`. It has a `spelling` if a stop string names it.
        """
        rules = self._rules
        before = self._held[-1].state_after if self._held else self._released_state
        text, unfinished = decode_whole_characters(before.unfinished + data)
        folded = text.casefold()
        # Most tokens take this fast path, since no phrase can start in them.
        if (
            self._is_idle
            and not unfinished
            and not spelling
            and rules.stops.first_characters.isdisjoint(text)
            and rules.banned.first_characters.isdisjoint(folded)
        ):
            return [(tag, text)]

        # Stop strings are looked for in the content alone, and not in the thinking.
        phase = before.phase
        spelled_content = text + spelling
        if rules.thinking and phase != CONTENT:
            phase, spelled_content = next_phase(phase, spelled_content, rules.thinking)
        content = spelled_content.removesuffix(spelling)

        visible_partial, stop = rules.stops.advance(before.visible_partial, content)
        spelled_partial, spelled_stop = rules.stops.advance(
            before.spelled_partial, spelled_content
        )
        folded_partial, ban = rules.banned.advance(before.folded_partial, folded)
        visible_length = before.visible_length + len(text)
        spelled_length = before.spelled_length + len(text) + len(spelling)
        folded_length = before.folded_length + len(folded)
        after = _State(
            unfinished,
            phase,
            visible_length,
            visible_partial,
            spelled_length,
            spelled_partial,
            folded_length,
            folded_partial,
        )
        self._held.append(_HeldToken(tag, text, after))
        self._is_idle = False

        # A stop string sets the length at which the visible text ends.
        final_length = None
        if may_stop and stop:
            content_start = visible_length - len(content)
            final_length = content_start + self._cut_offset(stop)
        elif may_stop and spelled_stop:
            content_start = spelled_length - len(spelled_content)
            spelled_cut = content_start + self._cut_offset(spelled_stop)
            final_length = self._visible_offset(spelled_cut)

        if final_length is not None:
            # A banned phrase does no harm in the text that the stop string cuts off.
            kept_length = max(0, final_length - before.visible_length)
            kept_folded = text[:kept_length].casefold()
            _, ban = rules.banned.advance(before.folded_partial, kept_folded)
        if ban:
            return self._describe_ban(ban, before)
        if final_length is not None:
            return Stopped(self._release_up_to(final_length))
        return self._release_safe_tokens()

    def rewind_to(self, count: int) -> None:
        """Takes back all but the first `count` of the tokens that are held."""
        del self._held[count:]
        self._cleared_count = min(self._cleared_count, count)

    def finish(self) -> list[tuple[Tag, str]]:
        """Releases every held token. A last character that is incomplete is dropped."""
        return self._release(len(self._held))

    def _cut_offset(self, stop: Match) -> int:
        """Returns where a stop string ends the reply, within the text just searched.

        The offset is negative if the cut falls in an earlier token.
        """
        return stop.end if self._rules.include_stop else stop.start

    def _state_before(self, index: int) -> _State:
        """Returns the state before the held token with this index."""
        if index == 0:
            return self._released_state
        return self._held[index - 1].state_after

    def _visible_offset(self, spelled_offset: int) -> int:
        """Converts an offset in the spelled text to one in the visible text."""
        spelled_end = attrgetter("state_after.spelled_length")
        index = bisect_right(self._held, spelled_offset, key=spelled_end)
        before = self._state_before(index)
        if index == len(self._held):
            return before.visible_length
        offset_in_token = spelled_offset - before.spelled_length
        # An offset inside a hidden token's spelling has no visible text to count.
        visible_end = self._held[index].state_after.visible_length
        return min(before.visible_length + offset_in_token, visible_end)

    def _describe_ban(self, ban: Match, before: _State) -> Banned:
        """Describes a phrase that ends in the newest token, which follows `before`."""
        phrase_start = before.folded_length + ban.start
        folded_end = attrgetter("state_after.folded_length")
        first_index = bisect_right(self._held, phrase_start, key=folded_end)
        # Earlier tokens may hold the first bytes of the phrase's first character.
        while first_index > 0 and self._state_before(first_index).unfinished:
            first_index -= 1
        ending = ban.phrase[-ban.end :]
        return Banned(ban.phrase, ending, tokens=len(self._held) - first_index)

    def _release_safe_tokens(self) -> list[tuple[Tag, str]]:
        """Releases the held tokens that no stop string or banned phrase can reach."""
        now = self._held[-1].state_after
        if now.phase.name == "start":
            # What looks like the start of a thinking tag may yet prove to be content,
            # and hold a stop string.
            return []

        visible_limit = now.visible_length - len(now.visible_partial)
        spelled_limit = now.spelled_length - len(now.spelled_partial)
        folded_limit = now.folded_length - len(now.folded_partial)
        release_count = 0
        while self._cleared_count < len(self._held):
            state = self._held[self._cleared_count].state_after
            reaches_partial_match = (
                state.visible_length > visible_limit
                or state.spelled_length > spelled_limit
                or state.folded_length > folded_limit
            )
            if reaches_partial_match:
                break
            self._cleared_count += 1
            if self._can_release_through(state):
                release_count = self._cleared_count
        released = self._release(release_count)

        has_partial = now.visible_partial or now.spelled_partial or now.folded_partial
        self._is_idle = not self._held and not has_partial and now.phase == CONTENT
        return released

    def _can_release_through(self, state: _State) -> bool:
        """Says whether the released text may end at a state."""
        if state.unfinished:
            return False
        may_be_in_stop_string = (
            state.visible_partial
            or state.spelled_partial
            or state.phase.name == "start"
        )
        if not may_be_in_stop_string:
            return True
        # A banned phrase can rewind the reply to this state. The stop string could then
        # be completed after all, and its start must not have been sent.
        return not self._rules.banned

    def _release(self, count: int) -> list[tuple[Tag, str]]:
        """Releases the first `count` of the held tokens."""
        self._released_state = self._state_before(count)
        released = [(held.tag, held.text) for held in self._held[:count]]
        del self._held[:count]
        self._cleared_count = max(0, self._cleared_count - count)
        return released

    def _release_up_to(self, visible_length: int) -> list[tuple[Tag, str]]:
        """Releases the held text up to a length, and drops the rest of it."""
        remaining = visible_length - self._released_state.visible_length
        released = []
        for tag, text in self.finish():
            if remaining <= 0:
                break
            released.append((tag, text[:remaining]))
            remaining -= len(text)
        return released
