"""Finds the messages' own text in a rendered conversation, so that BPE-dropout can keep to it.

The conversation is rendered a second time, with a mark on each side of that text. A template may cut
a message and lose a mark, or write something else because of one, so the prompt is never that copy.
"""

import re
import secrets
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

# Marks that pass through a template unharmed, and that no client can guess. A passage's number follows.
_OPEN, _CLOSE = (f"{secrets.randbits(64):020d}" for _ in range(2))
_DIGITS = 8
MARK = re.compile(f"({_OPEN}|{_CLOSE})([0-9]{{{_DIGITS}}})")

_WORD = re.compile(r"\W*\w+|\W+")  # with the spaces and punctuation before it
_CONTEXT = 16  # characters of the template that tell a message "user" from the header of that name
_MOST_DRIFT = 4096  # characters by which a mark may change what the template writes before the next


class Span(NamedTuple):
    start: int
    end: int


class _Mark(NamedTuple):
    position: int  # in the text without marks
    passage: int
    opens: bool


class MessageMarker:
    """Marks the messages of one conversation, and then finds them in what the template wrote."""

    def __init__(self, tags: Iterable[str]) -> None:
        """Templates cut messages at `tags`, so the text on each side of one is a passage of its own."""
        self._tag = re.compile(f"({'|'.join(map(re.escape, tags))})")
        self._passages: list[str] = []

    def marked(self, content: str) -> str:
        parts = self._tag.split(content)
        parts[::2] = map(self._marked_passage, parts[::2])
        return "".join(parts)

    def spans(self, marked: str, prompt: str) -> list[Span]:
        """Where message text stands in `prompt`, in order. `marked` is the marked messages' rendering."""
        unmarked = MARK.sub("", marked)
        spans = list(self._spans_between(_marks_in(marked), unmarked))
        return (
            spans if unmarked == prompt else list(_found_again(spans, unmarked, prompt))
        )

    def _marked_passage(self, text: str) -> str:
        passage = (
            text.strip()
        )  # the marks go inside the whitespace, which templates trim
        if not passage:
            return text
        number = f"{len(self._passages):0{_DIGITS}d}"
        self._passages.append(passage)
        return text.replace(passage, f"{_OPEN}{number}{passage}{_CLOSE}{number}", 1)

    def _spans_between(self, marks: list[_Mark], text: str) -> Iterator[Span]:
        """Beside a mark that lost its partner, message text reaches as far as it equals the passage."""
        edges = [_Mark(0, -1, opens=False), *marks, _Mark(len(text), -1, opens=True)]
        for left, right in pairwise(edges):
            if left.opens and not right.opens and left.passage == right.passage:
                yield Span(left.position, right.position)
                continue
            between = text[left.position : right.position]
            if left.opens:
                head = _shared_words(self._passages[left.passage], between)
                yield Span(left.position, left.position + head)
            if not right.opens:
                tail = _shared_words(self._passages[right.passage][::-1], between[::-1])
                yield Span(right.position - tail, right.position)


def _marks_in(marked: str) -> list[_Mark]:
    marks = []
    removed = 0
    for match in MARK.finditer(marked):
        marks.append(
            _Mark(match.start() - removed, int(match[2]), opens=match[1] == _OPEN)
        )
        removed += len(match[0])
    return marks


def _shared_words(passage: str, text: str) -> int:
    """How far both start alike, to the end of a word: past it, one tag may look like another by chance."""
    shared = 0
    for word in _WORD.finditer(passage):
        if not text.startswith(word[0], shared):
            break
        shared = word.end()
    return shared


def _found_again(spans: list[Span], source: str, target: str) -> Iterator[Span]:
    """The spans of `source` in `target`, which is nearly the same text."""
    source_done = 0
    target_done = 0
    previous_end = 0
    for start, end in spans:
        passage = source[start:end].strip()
        start = source.index(passage, start)
        context = source[max(previous_end, start - _CONTEXT) : start].lstrip()
        previous_end = end
        reach = target_done + (end - source_done) + _MOST_DRIFT
        found = target.find(context + passage, target_done, reach)
        if passage and found >= 0:
            source_done = start + len(passage)
            target_done = found + len(context) + len(passage)
            yield Span(target_done - len(passage), target_done)
