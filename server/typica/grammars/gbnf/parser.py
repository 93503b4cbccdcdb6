"""Parses GBNF into a syntax tree.

Beyond llama.cpp's syntax, a line may start with `|`, and a name may hold underscores.
"""

import re
import sys
from typing import NamedTuple, NoReturn

from typica.grammars.gbnf.nodes import (
    ROOT,
    Characters,
    CodePointRange,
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


class _Bounds(NamedTuple):
    """How often an item repeats. A `maximum` of None sets no limit."""

    minimum: int
    maximum: int | None


_BLANKS = re.compile(r"(?:[ \t]|#[^\r\n]*+)*+")
_BLANK_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*+)*+")
_NAME = re.compile(r"[\w-]+")
_RULE_HEAD = re.compile(r"([\w-]++)[ \t]*::=")
_BOUNDS = re.compile(
    r"\{\s*+(?P<minimum>[0-9]++)\s*+(?:(?P<comma>,)\s*+(?P<maximum>[0-9]*+)\s*+)?\}"
)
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
_OPERATORS = {"*": _Bounds(0, None), "+": _Bounds(1, None), "?": _Bounds(0, 1)}
# Unicode's scalar values are all code points but the surrogates, which UTF-8 lacks.
_SCALAR_VALUES = (CodePointRange(0, 0xD7FF), CodePointRange(0xE000, sys.maxunicode))


def parse(source: str) -> RuleSet:
    """Returns the rules of a grammar, or raises a `GbnfError`."""
    return _Parser(source).rules()


class _Parser:
    """A recursive-descent parser. A method named after a construct reads one."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._offset = 0
        self._open_groups = 0
        self._first_use_offsets: dict[str, int] = {}
        # For each node, these hold how deeply it nests and the greatest product of the
        # minimum counts of repetitions that nest in it.
        self._heights: dict[Node, int] = {}
        self._repetitions: dict[Node, int] = {}

    def rules(self) -> RuleSet:
        rules: RuleSet = {}
        self._match(_BLANK_LINES)
        while self._peek():
            head = self._expect(_RULE_HEAD, "a rule's name and `::=`")
            self._match(_BLANK_LINES)
            # As in llama.cpp, a later definition replaces an earlier one.
            rules[head[1]] = self._alternatives()
            self._match(_BLANK_LINES)
        for name, offset in self._first_use_offsets.items():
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
            while (bounds := self._bounds()) is not None:
                item = self._checked(Repeat(item, bounds.minimum, bounds.maximum))
                self._skip_blanks()
            items.append(item)
        return self._checked(sequence(items))

    def _item(self) -> Node | None:
        """Reads one item of a sequence, or returns None at the sequence's end."""
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._character_class()
        if self._take("."):
            return Characters(_SCALAR_VALUES)
        if self._take("!"):
            return self._negated_token()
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
        return self._reference()

    def _reference(self) -> Reference | None:
        starts_next_rule = _RULE_HEAD.match(self._source, self._offset)
        if starts_next_rule:
            return None
        name = self._match(_NAME)
        if name is None:
            return None
        self._first_use_offsets.setdefault(name[0], name.start())
        return Reference(name[0])

    def _literal(self) -> Node:
        code_points = []
        while not self._take('"'):
            code_points.append(self._code_point())
        if all(map(_is_scalar_value, code_points)):
            return Text("".join(map(chr, code_points)))
        # No reply can hold this text.
        return Characters(ranges=())

    def _character_class(self) -> Node:
        is_negated = self._take("^")
        ranges = []
        while not self._take("]"):
            ranges.append(self._range())
        if not ranges:
            # llama.cpp reads `[]` and `[^]` as no item at all.
            return Text("")
        ranges = [span for span in ranges if span.low <= span.high]
        if is_negated:
            ranges = _complement(ranges)
        return Characters(_clip_to_scalar_values(ranges))

    def _range(self) -> CodePointRange:
        low = self._code_point()
        # A dash at the end of a class stands for itself.
        if self._peek(2) != "-]" and self._take("-"):
            return CodePointRange(low, self._code_point())
        return CodePointRange(low, low)

    def _code_point(self) -> int:
        hex_escape = self._match(_HEX_ESCAPE)
        if hex_escape:
            digits = hex_escape[0][2:]
            return int(digits, 16)
        character = self._peek()
        if not character:
            self._fail("a string or a character class is not closed")
        if character != "\\":
            self._offset += 1
            return ord(character)
        escaped = self._peek(2)[1:]
        if escaped not in _ESCAPES:
            self._fail("unknown or incomplete escape")
        self._offset += 2
        return ord(_ESCAPES[escaped])

    def _token(self) -> Token:
        token = self._expect(_TOKEN, "a token, such as `<think>` or `<[1000]>`")
        return Token(token[0])

    def _negated_token(self) -> Node:
        """Reads the token of `!<name>*` or `!<name>+`, and returns any one character.

        Characters never match a special token, so a run of other tokens is any text.
        """
        token = self._token()
        self._skip_blanks()
        is_given_by_id = token.spelling.startswith("<[")
        is_repeated = self._peek() in ("*", "+")
        if is_given_by_id or not is_repeated:
            self._fail(
                "a negated token can be enforced only as `!<name>*` or `!<name>+`"
            )
        return Characters(_SCALAR_VALUES)

    def _bounds(self) -> _Bounds | None:
        """Reads a repetition operator, or returns None if none comes next."""
        for operator, bounds in _OPERATORS.items():
            if self._take(operator):
                return bounds
        if self._peek() != "{":
            return None
        written = self._expect(_BOUNDS, "`{m}`, `{m,}` or `{m,n}`")
        minimum = self._to_count(written["minimum"])
        if not written["comma"]:
            return _Bounds(minimum, minimum)
        if not written["maximum"]:
            return _Bounds(minimum, None)
        maximum = self._to_count(written["maximum"])
        if maximum < minimum:
            self._fail("a repetition's maximum is below its minimum")
        return _Bounds(minimum, maximum)

    def _to_count(self, digits: str) -> int:
        # `int` would raise an error of its own for thousands of digits.
        count = float(digits)
        self._check_repetitions(count)
        return int(count)

    def _checked(self, node: Node) -> Node:
        """Returns the node, unless it nests too deeply or repeats too often."""
        height = 1
        repetitions = 1
        for child in children(node):
            height = max(height, 1 + self._heights.get(child, 0))
            repetitions = max(repetitions, self._repetitions.get(child, 1))
        if isinstance(node, Repeat):
            repetitions *= max(node.minimum, 1)
        self._check_depth(height)
        self._check_repetitions(repetitions)
        self._heights[node] = height
        self._repetitions[node] = repetitions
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
        """Skips spaces and comments, and inside a group also line breaks."""
        self._match(_BLANK_LINES if self._open_groups else _BLANKS)

    def _peek(self, length: int = 1) -> str:
        return self._source[self._offset : self._offset + length]

    def _take(self, character: str) -> bool:
        """Moves past the character if it comes next, and says whether it did."""
        if self._peek() != character:
            return False
        self._offset += 1
        return True

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Moves past the pattern if it comes next, and returns the match."""
        match = pattern.match(self._source, self._offset)
        if match:
            self._offset = match.end()
        return match

    def _expect(self, pattern: re.Pattern[str], description: str) -> re.Match[str]:
        match = self._match(pattern)
        if match is None:
            self._fail(f"expected {description}")
        return match

    def _fail(self, reason: str) -> NoReturn:
        line = self._source.count("\n", 0, self._offset) + 1
        place = f"before {self._peek(20)!r}" if self._peek() else "at the end"
        raise GbnfError(f"{reason} (line {line}, {place})")


def _is_scalar_value(code_point: int) -> bool:
    return any(low <= code_point <= high for low, high in _SCALAR_VALUES)


def _complement(ranges: list[CodePointRange]) -> list[CodePointRange]:
    gaps = []
    start = 0
    for low, high in sorted(ranges):
        if start < low:
            gaps.append(CodePointRange(start, low - 1))
        start = max(start, high + 1)
    gaps.append(CodePointRange(start, sys.maxunicode))
    return gaps


def _clip_to_scalar_values(ranges: list[CodePointRange]) -> tuple[CodePointRange, ...]:
    clipped = []
    for span in ranges:
        for valid in _SCALAR_VALUES:
            low = max(span.low, valid.low)
            high = min(span.high, valid.high)
            if low <= high:
                clipped.append(CodePointRange(low, high))
    return tuple(clipped)
