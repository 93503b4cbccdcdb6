"""Finds the messages' own text in a rendered conversation, for BPE-dropout to keep to.

A *passage* is a stretch of one message's text. The conversation is rendered a second
time, with a numbered *delimiter* on each side of every passage, and the delimiters show
where the passages went. That copy is never the prompt: a template may cut a message and
lose a delimiter, or write something else because of one.
"""

import re
import secrets
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

# A delimiter is one of these texts and then its passage's number. Digits pass through a
# template unharmed, and no client can guess these.
_OPEN = f"{secrets.randbits(64):020d}"
_CLOSE = f"{secrets.randbits(64):020d}"
_NUMBER_DIGITS = 8
_DELIMITER = re.compile(
    f"(?P<side>{_OPEN}|{_CLOSE})(?P<number>[0-9]{{{_NUMBER_DIGITS}}})"
)
_NO_PASSAGE = -1

# A word takes the spaces and punctuation before it along.
_WORD = re.compile(r"\W*\w+|\W+")
# A passage is looked for with this many characters of the template's text before it.
# They tell a message that reads "user" from the header of a user's turn.
_CONTEXT_LENGTH = 16
# Delimiters may shift what a template writes between two passages by this much.
_MAX_DRIFT = 4096


class Span(NamedTuple):
    """A range of characters in a text, with `end` left out."""

    start: int
    end: int


class _Delimiter(NamedTuple):
    """A delimiter that was found in a template's output."""

    offset: int  # in the output with all delimiters removed
    passage_number: int
    opens: bool


def remove_delimiters(text: str) -> str:
    """Returns a text without the delimiters that `MessageLocator` adds."""
    return _DELIMITER.sub("", text)


class MessageLocator:
    """Delimits the messages of one conversation, and then finds them in the prompt."""

    def __init__(self, tags: Iterable[str]) -> None:
        """Templates cut messages at `tags`, so a passage never reaches across one."""
        any_tag = "|".join(map(re.escape, tags))
        self._tag_regex = re.compile(f"({any_tag})")
        self._passages: list[str] = []

    def add_delimiters(self, content: str) -> str:
        """Returns a message's content with delimiters around each of its passages."""
        # The split keeps the tags, so text and tags alternate.
        parts = self._tag_regex.split(content)
        for index in range(0, len(parts), 2):
            parts[index] = self._delimit_passage(parts[index])
        return "".join(parts)

    def find_spans(self, delimited_prompt: str, prompt: str) -> list[Span]:
        """Returns the spans of message text in `prompt`, in order.

        `delimited_prompt` is what the template made of the delimited messages.
        """
        delimiters = _find_delimiters(delimited_prompt)
        stripped_prompt = remove_delimiters(delimited_prompt)
        spans = list(self._spans_between(delimiters, stripped_prompt))
        if stripped_prompt == prompt:
            return spans
        # The delimiters changed what the template wrote.
        return list(_relocate_spans(spans, stripped_prompt, prompt))

    def _delimit_passage(self, text: str) -> str:
        # The delimiters go inside the whitespace, so that a template can still trim it.
        passage = text.strip()
        if not passage:
            return text
        number = str(len(self._passages)).zfill(_NUMBER_DIGITS)
        self._passages.append(passage)
        delimited = f"{_OPEN}{number}{passage}{_CLOSE}{number}"
        return text.replace(passage, delimited, 1)

    def _spans_between(self, delimiters: list[_Delimiter], text: str) -> Iterator[Span]:
        """Yields the spans of message text that the delimiters show in `text`.

        Where a delimiter has lost its partner, the span reaches from it for as long as
        the text agrees with the passage.
        """
        text_start = _Delimiter(0, _NO_PASSAGE, opens=False)
        text_end = _Delimiter(len(text), _NO_PASSAGE, opens=True)
        for left, right in pairwise([text_start, *delimiters, text_end]):
            is_same_passage = left.passage_number == right.passage_number
            if is_same_passage and left.opens and not right.opens:
                yield Span(left.offset, right.offset)
                continue
            between = text[left.offset : right.offset]
            if left.opens:
                passage = self._passages[left.passage_number]
                length = _common_prefix_length(passage, between)
                yield Span(left.offset, left.offset + length)
            if not right.opens:
                passage = self._passages[right.passage_number]
                length = _common_suffix_length(passage, between)
                yield Span(right.offset - length, right.offset)


def _find_delimiters(text: str) -> list[_Delimiter]:
    delimiters = []
    removed_length = 0
    for match in _DELIMITER.finditer(text):
        delimiter = _Delimiter(
            offset=match.start() - removed_length,
            passage_number=int(match["number"]),
            opens=match["side"] == _OPEN,
        )
        delimiters.append(delimiter)
        removed_length += len(match.group())
    return delimiters


def _common_prefix_length(passage: str, text: str) -> int:
    """Returns the length of the whole words with which both texts start.

    Part of a word does not count, since one tag may start like another by chance.
    """
    length = 0
    for word in _WORD.finditer(passage):
        if not text.startswith(word.group(), length):
            break
        length = word.end()
    return length


def _common_suffix_length(passage: str, text: str) -> int:
    """Returns the length of the whole words with which both texts end."""
    return _common_prefix_length(passage[::-1], text[::-1])


def _relocate_spans(spans: list[Span], source: str, target: str) -> Iterator[Span]:
    """Yields where the spans of `source` stand in `target`, which is nearly the same.

    A span that cannot be found is left out.
    """
    # These are the ends of the last passage that was found, in each of the texts.
    source_offset = 0
    target_offset = 0
    previous_span_end = 0
    for span in spans:
        passage = source[span.start : span.end].strip()
        passage_start = source.index(passage, span.start)
        context_start = max(previous_span_end, passage_start - _CONTEXT_LENGTH)
        context = source[context_start:passage_start].lstrip()
        previous_span_end = span.end
        if not passage:
            continue

        expected_end = target_offset + (span.end - source_offset)
        found = target.find(context + passage, target_offset, expected_end + _MAX_DRIFT)
        if found < 0:
            continue
        target_start = found + len(context)
        target_offset = target_start + len(passage)
        source_offset = passage_start + len(passage)
        yield Span(target_start, target_offset)
