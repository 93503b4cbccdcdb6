"""Turns a reply's tokens into text, holding back what may yet be a stop string or a banned phrase."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from typica.text.phrases import Phrases
from typica.text.vocabulary import decode_whole_characters

Tag = TypeVar("Tag")


@dataclass(slots=True)
class _Held(Generic[Tag]):
    tag: Tag
    text: str
    unfinished_before: bytes


class Verdict(NamedTuple, Generic[Tag]):
    released: list[tuple[Tag, str]]  # tokens that are now final, each with the text that it adds
    stopped: bool = False
    retracted: int = 0  # how many of the latest tokens spell a banned phrase, and are taken back


class ReplyText(Generic[Tag]):
    """Tokens are held and released whole, so that one that has been released is never taken back."""

    def __init__(self, stops: Phrases, banned: Phrases, *, include_stop: bool) -> None:
        self._stops, self._banned, self._include_stop = stops, banned, include_stop
        self._held: list[_Held[Tag]] = []
        self._unfinished = b""

    def push(self, tag: Tag, data: bytes, *, may_stop: bool = True) -> Verdict[Tag]:
        new, unfinished = decode_whole_characters(self._unfinished + data)
        if not (self._held or unfinished or self._stops.may_start_in(new) or self._banned.may_start_in(new)):
            return Verdict([(tag, new)])  # as for nearly every token
        before = "".join(held.text for held in self._held)
        self._held.append(_Held(tag, new, self._unfinished))
        self._unfinished, text = unfinished, before + new

        stop, safe = self._stops.search(text, len(before))
        if stop and may_stop:
            text = text[: stop[1] if self._include_stop else stop[0]]
        ban = self._banned.search(text, min(len(before), len(text)))
        if ban.match:
            first = self._token_at(ban.match[0])
            retracted = len(self._held) - first
            self._unfinished = self._held[first].unfinished_before
            del self._held[first:]
            return Verdict([], retracted=retracted)
        if stop and may_stop:
            return Verdict(self._release_up_to(len(text)), stopped=True)
        return Verdict(self._release(self._token_at(min(safe, ban.safe))))

    def finish(self) -> list[tuple[Tag, str]]:
        """Releases the rest. A character that the reply's end cuts in two is dropped."""
        return self._release(len(self._held))

    def _token_at(self, offset: int) -> int:
        """The held token with the first byte of that character, which may be still to come."""
        index = 0
        while index < len(self._held) and offset >= len(self._held[index].text):
            offset -= len(self._held[index].text)
            index += 1
        unfinished = self._held[index].unfinished_before if index < len(self._held) else self._unfinished
        while offset == 0 and unfinished and index > 0:
            index -= 1
            offset, unfinished = len(self._held[index].text), self._held[index].unfinished_before
        return index

    def _release(self, count: int) -> list[tuple[Tag, str]]:
        released = [(held.tag, held.text) for held in self._held[:count]]
        del self._held[:count]
        return released

    def _release_up_to(self, length: int) -> list[tuple[Tag, str]]:
        released = []
        for tag, text in self.finish():
            if length > 0:
                released.append((tag, text[:length]))
            length -= len(text)
        return released
