"""Reads GBNF. Beyond llama.cpp's syntax, a line may start with a bar, and a name may hold underscores."""

import re
import sys
from typing import NoReturn

from typica.grammars.gbnf.nodes import (
    ROOT,
    Characters,
    GbnfError,
    Node,
    Reference,
    Repeat,
    RuleSet,
    Text,
    Token,
    children,
    choice,
    sequence,
)

MAX_DEPTH = 200
MAX_REPETITIONS = 100_000

_BLANKS = re.compile(r"(?:[ \t]|#[^\r\n]*+)*+")
_BLANK_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*+)*+")
_NAME = re.compile(r"[\w-]+")
_RULE_HEAD = re.compile(r"([\w-]++)[ \t]*::=")
_COUNTS = re.compile(r"\{\s*+([0-9]++)\s*+(?:(,)\s*+([0-9]*+)\s*+)?\}")
_TOKEN = re.compile(r"<\[[0-9]+(?:[,-][0-9]+)*\]>|<[^<>\s\[][^<>\s]*>")
_HEX_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_ESCAPES = {
    "t": "\t",
    "r": "\r",
    "n": "\n",
    "\\": "\\",
    '"': '"',
    "[": "[",
    "]": "]",
    "-": "-",
}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SCALAR_VALUES = (
    (0, 0xD7FF),
    (0xE000, sys.maxunicode),
)  # UTF-8 cannot spell the surrogates


def parse(source: str) -> RuleSet:
    return _Parser(source).rules()


class _Parser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._offset = 0
        self._open_groups = 0
        self._first_uses: dict[str, int] = {}
        self._heights: dict[Node, int] = {}
        self._copies: dict[Node, int] = {}

    def rules(self) -> RuleSet:
        rules: RuleSet = {}
        self._match(_BLANK_LINES)
        while self._peek():
            head = self._match(_RULE_HEAD) or self._fail(
                "expected a rule's name and `::=`"
            )
            self._match(_BLANK_LINES)
            rules[head[1]] = (
                self._alternatives()
            )  # as in llama.cpp, a later definition replaces an earlier
            self._match(_BLANK_LINES)
        for name, offset in self._first_uses.items():
            if name not in rules:
                self._offset = offset
                self._fail(f"the rule `{name[:100]}` is not defined")
        if ROOT not in rules:
            raise GbnfError(f"it has no rule named `{ROOT}`")
        return rules

    def _alternatives(self) -> Node:
        alternatives = [self._sequence()]
        self._match(_BLANK_LINES)
        while self._take("|"):
            self._match(_BLANK_LINES)
            alternatives.append(self._sequence())
            self._match(_BLANK_LINES)
        return self._checked(choice(alternatives))

    def _sequence(self) -> Node:
        items = []
        while (item := self._item()) is not None:
            self._skip_blanks()
            while (counts := self._counts()) is not None:
                item = self._checked(Repeat(item, *counts))
                self._skip_blanks()
            items.append(item)
        return self._checked(sequence(items))

    def _item(self) -> Node | None:
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._character_class()
        if self._take("."):
            return Characters(_SCALAR_VALUES)
        if self._take("!"):
            return self._text_before_token()
        if self._peek() == "<":
            return self._token()
        if self._take("("):
            self._open_groups += 1
            self._check_depth(self._open_groups)
            self._skip_blanks()
            group = self._alternatives()
            if not self._take(")"):
                self._fail("expected `)`")
            self._open_groups -= 1
            return group
        if not _RULE_HEAD.match(self._source, self._offset) and (
            name := self._match(_NAME)
        ):
            self._first_uses.setdefault(name[0], name.start())
            return Reference(name[0])
        return None

    def _literal(self) -> Node:
        code_points = []
        while not self._take('"'):
            code_points.append(self._code_point())
        if all(map(_is_scalar_value, code_points)):
            return Text("".join(map(chr, code_points)))
        return Characters(())

    def _character_class(self) -> Node:
        is_negated = self._take("^")
        ranges = []
        while not self._take("]"):
            low = high = self._code_point()
            if self._peek(2) != "-]" and self._take("-"):
                high = self._code_point()
            ranges.append((low, high))
        if not ranges:
            return Text("")  # llama.cpp reads `[]` and `[^]` as no item at all
        ranges = [(low, high) for low, high in ranges if low <= high]
        return Characters(_scalar_values(_complement(ranges) if is_negated else ranges))

    def _code_point(self) -> int:
        if escape := self._match(_HEX_ESCAPE):
            return int(escape[0][2:], 16)
        character = self._peek()
        if not character:
            self._fail("a string or a character class is not closed")
        if character == "\\":
            character = _ESCAPES.get(self._peek(2)[1:]) or self._fail(
                "unknown or incomplete escape"
            )
            self._offset += 1
        self._offset += 1
        return ord(character)

    def _token(self) -> Token:
        token = self._match(_TOKEN) or self._fail(
            "expected a token, such as `<think>` or `<[1000]>`"
        )
        return Token(token[0])

    def _text_before_token(self) -> Node:
        """Characters never match a special token, so any number of other tokens is any text."""
        token = self._token()
        self._skip_blanks()
        if token.spelling.startswith("<[") or self._peek() not in ("*", "+"):
            self._fail(
                "a negated token can be enforced only as `!<name>*` or `!<name>+`"
            )
        return Characters(_SCALAR_VALUES)

    def _counts(self) -> tuple[int, int | None] | None:
        for operator, bounds in _OPERATORS.items():
            if self._take(operator):
                return bounds
        if self._peek() != "{":
            return None
        counts = self._match(_COUNTS) or self._fail("expected `{m}`, `{m,}` or `{m,n}`")
        minimum = self._count(counts[1])
        if not counts[2]:
            return minimum, minimum
        if not counts[3]:
            return minimum, None
        maximum = self._count(counts[3])
        if maximum < minimum:
            self._fail("a repetition's maximum is below its minimum")
        return minimum, maximum

    def _count(self, digits: str) -> int:
        count = float(digits)  # int() refuses thousands of digits
        self._check_repetitions(count)
        return int(count)

    def _checked(self, node: Node) -> Node:
        """Refuses a node that nests too deeply, or whose nested repetitions multiply to too many."""
        height = 1 + max(
            (self._heights.get(child, 0) for child in children(node)), default=0
        )
        copies = max(
            (self._copies.get(child, 1) for child in children(node)), default=1
        )
        if isinstance(node, Repeat):
            copies *= max(node.minimum, 1)
        self._check_depth(height)
        self._check_repetitions(copies)
        self._heights[node] = height
        self._copies[node] = copies
        return node

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self._fail(
                f"it is too complex: groups and repetitions nest over {MAX_DEPTH} deep"
            )

    def _check_repetitions(self, count: float) -> None:
        if count > MAX_REPETITIONS:
            self._fail(
                f"it is too complex: a repetition count is over {MAX_REPETITIONS}"
            )

    def _skip_blanks(self) -> None:
        self._match(_BLANK_LINES if self._open_groups else _BLANKS)

    def _peek(self, length: int = 1) -> str:
        return self._source[self._offset : self._offset + length]

    def _take(self, character: str) -> bool:
        if self._peek() != character:
            return False
        self._offset += 1
        return True

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._source, self._offset):
            self._offset = match.end()
        return match

    def _fail(self, reason: str) -> NoReturn:
        line = self._source.count("\n", 0, self._offset) + 1
        place = f"before {self._peek(20)!r}" if self._peek() else "at the end"
        raise GbnfError(f"{reason} (line {line}, {place})")


def _is_scalar_value(code_point: int) -> bool:
    return any(low <= code_point <= high for low, high in _SCALAR_VALUES)


def _complement(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps = []
    start = 0
    for low, high in sorted(ranges):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return [*gaps, (start, sys.maxunicode)]


def _scalar_values(ranges: list[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    clipped = [
        (max(low, first), min(high, last))
        for low, high in ranges
        for first, last in _SCALAR_VALUES
    ]
    return tuple((low, high) for low, high in clipped if low <= high)
