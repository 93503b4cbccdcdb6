"""Finds which steps of a grammar a reply may take at the same byte.

A *position* is one character of the grammar, and a *step* leads from one position to the next. A step
belongs to the node that joins the two: a literal, a sequence or a repetition. The automaton accepts more
than the grammar, since it does not count repetitions and lets a recursive rule return to any caller. So it
may find steps together that never are, but it misses none.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from typica.grammars.gbnf.nodes import (
    ROOT,
    Characters,
    Choice,
    Node,
    Reference,
    Repeat,
    RuleSet,
    Sequence,
    Text,
    Token,
)

_MAX_WORK = 500_000
_MAX_DEPTH = 250
_TOKEN_MARK = (
    0xFF  # llguidance starts a whole token with this byte, which UTF-8 never has
)


class TooLargeError(Exception):
    """The search would take too long."""


@dataclass(eq=False, slots=True)
class _Position:
    first_bytes: frozenset[int] = frozenset()  # none at the entry or the exit of a rule
    steps: list["_Steps"] = field(default_factory=list)


class _Steps(NamedTuple):
    owner: Node
    targets: list[_Position]


class _Fragment(NamedTuple):
    first: list[_Position]
    last: list[_Position]
    is_optional: bool


class Automaton:
    """A position automaton of the grammar, in which each use of a regular rule is a copy."""

    def __init__(self, rules: RuleSet, regular: set[Node]) -> None:
        self._rules = rules
        self._regular = regular
        self._work = 0
        self._entries = {
            name: _Position() for name, body in rules.items() if body not in regular
        }
        self._exits = {name: _Position() for name in self._entries}
        for name, entry in self._entries.items():
            body = rules[name]
            parts = [_single(entry), self._build(body, 0), _single(self._exits[name])]
            self._join(parts, body)

    def rivals(self) -> Iterator[set[Node]]:
        """Sets of nodes whose steps may all read the same next byte, after the same text."""
        start = frozenset([self._entries[ROOT]])
        seen = {start}
        pending = [start]
        while pending:
            owners: dict[int, set[Node]] = defaultdict(set)
            targets: dict[int, set[_Position]] = defaultdict(set)
            for owner, target in self._steps_from(pending.pop()):
                self._spend(1 + len(target.first_bytes) // 4)
                for byte in target.first_bytes:
                    owners[byte].add(owner)
                    targets[byte].add(target)
            yield from map(
                set, {frozenset(group) for group in owners.values() if len(group) > 1}
            )
            states = set(map(frozenset, targets.values())) - seen
            seen |= states
            pending += states

    def _steps_from(
        self, state: frozenset[_Position]
    ) -> Iterator[tuple[Node, _Position]]:
        passed = set(state)
        pending = list(state)
        while pending:
            for owner, targets in pending.pop().steps:
                self._spend(len(targets))
                for target in targets:
                    if target.first_bytes:
                        yield owner, target
                    elif target not in passed:
                        passed.add(target)
                        pending.append(target)

    def _build(self, node: Node, depth: int) -> _Fragment:
        self._spend(4)
        if depth > _MAX_DEPTH:
            raise TooLargeError
        match node:
            case Text(text):
                self._spend(len(text))
                positions = [
                    _Position(frozenset(character.encode()[:1])) for character in text
                ]
                for position, following in pairwise(positions):
                    position.steps.append(_Steps(node, [following]))
                return _Fragment(positions[:1], positions[-1:], not text)
            case Characters(ranges):
                self._spend(len(ranges))
                return _single(_Position(_first_bytes(ranges)))
            case Token():
                return _single(_Position(frozenset([_TOKEN_MARK])))
            case Reference(name) if node in self._regular:
                return self._build(self._rules[name], depth + 1)
            case Reference(name):
                returned = _Position()
                self._link([self._exits[name]], [returned], node)
                return _Fragment([self._entries[name]], [returned], False)
            case Sequence(items):
                return self._join(
                    [self._build(item, depth + 1) for item in items], node
                )
            case Choice(items):
                parts = [self._build(item, depth + 1) for item in items]
                first = [position for part in parts for position in part.first]
                last = [position for part in parts for position in part.last]
                self._spend(len(first) + len(last))
                return _Fragment(first, last, any(part.is_optional for part in parts))
            case Repeat(item, minimum, maximum):
                part = self._build(item, depth + 1)
                if maximum != 1:
                    self._link(part.last, part.first, node)
                return part._replace(is_optional=part.is_optional or minimum == 0)

    def _join(self, parts: list[_Fragment], owner: Node) -> _Fragment:
        joined = _Fragment([], [], True)
        for part in parts:
            self._link(joined.last, part.first, owner)
            first = joined.first + part.first if joined.is_optional else joined.first
            last = joined.last + part.last if part.is_optional else part.last
            self._spend(1 + len(first) // 16)
            joined = _Fragment(first, last, joined.is_optional and part.is_optional)
        return joined

    def _link(
        self, sources: list[_Position], targets: list[_Position], owner: Node
    ) -> None:
        self._spend(len(sources))
        steps = _Steps(owner, targets)
        for source in sources:
            source.steps.append(steps)

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise TooLargeError


def _single(position: _Position) -> _Fragment:
    return _Fragment([position], [position], False)


def _first_bytes(ranges: tuple[tuple[int, int], ...]) -> frozenset[int]:
    """The lexer reads bytes, so it cannot yet tell apart two characters that start alike."""
    spans = [
        range(chr(low).encode()[0], chr(high).encode()[0] + 1) for low, high in ranges
    ]
    return frozenset().union(*spans)
