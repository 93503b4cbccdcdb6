"""Finds the nodes of a grammar that compete for the same byte of a reply.

A *position* is one character of the grammar, and a *transition* leads from one position
to the next. The *owner* of a transition is the node that joins the two positions: a
literal, a sequence or a repetition. Nodes *conflict* if, after the same text, a
transition of each can read the same next byte.

The automaton accepts more than the grammar does, since it does not count repetitions
and lets a recursive rule return to any caller. So it may report conflicts that cannot
happen, but it misses none.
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
    CodePointRange,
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
# llguidance starts a whole token with this byte, which never occurs in UTF-8.
_TOKEN_MARK = 0xFF


class TooLargeError(Exception):
    """The search for conflicts would take too long."""


@dataclass(eq=False, slots=True)
class _Position:
    """One character of the grammar, known by the bytes that it may start with.

    The entry to a rule and the exit from it are positions too, and have no bytes.
    """

    first_bytes: frozenset[int] = frozenset()
    transitions: list["_Transitions"] = field(default_factory=list)


class _Transitions(NamedTuple):
    """Transitions of one owner, to each of several positions."""

    owner: Node
    targets: list[_Position]


class _Fragment(NamedTuple):
    """The positions at which a match of one node may start and end."""

    first: list[_Position]
    last: list[_Position]
    is_optional: bool


class Automaton:
    """A position (Glushkov) automaton of a grammar.

    Each use of a regular rule gets a copy of its positions. Any other rule is built
    once, between an entry and an exit that all of its uses share.
    """

    def __init__(self, rules: RuleSet, regular: set[Node]) -> None:
        self._rules = rules
        self._regular = regular
        self._work = 0
        shared_rules = [name for name, body in rules.items() if body not in regular]
        self._entries = {name: _Position() for name in shared_rules}
        self._exits = {name: _Position() for name in shared_rules}
        for name in shared_rules:
            parts = [
                _fragment_of(self._entries[name]),
                self._build(rules[name], depth=0),
                _fragment_of(self._exits[name]),
            ]
            self._concatenate(parts, owner=rules[name])

    def conflicts(self) -> Iterator[frozenset[Node]]:
        """Yields each set of nodes that conflict with each other.

        This is the subset construction: a state is the set of positions that one text
        can lead to.
        """
        start = frozenset([self._entries[ROOT]])
        seen = {start}
        pending = [start]
        while pending:
            owners_by_byte: dict[int, set[Node]] = defaultdict(set)
            targets_by_byte: dict[int, set[_Position]] = defaultdict(set)
            for owner, target in self._transitions_from(pending.pop()):
                self._spend(1 + len(target.first_bytes) // 4)
                for byte in target.first_bytes:
                    owners_by_byte[byte].add(owner)
                    targets_by_byte[byte].add(target)
            # Many bytes have the same owners, which are reported only once.
            yield from {
                frozenset(owners)
                for owners in owners_by_byte.values()
                if len(owners) > 1
            }
            next_states = {frozenset(targets) for targets in targets_by_byte.values()}
            new_states = next_states - seen
            seen |= new_states
            pending += new_states

    def _transitions_from(
        self, state: frozenset[_Position]
    ) -> Iterator[tuple[Node, _Position]]:
        """Yields the owner and the target of each transition that can read a byte.

        The entries and exits of rules read nothing, so the search passes through them.
        """
        visited = set(state)
        pending = list(state)
        while pending:
            for owner, targets in pending.pop().transitions:
                self._spend(len(targets))
                for target in targets:
                    if target.first_bytes:
                        yield owner, target
                    elif target not in visited:
                        visited.add(target)
                        pending.append(target)

    def _build(self, node: Node, depth: int) -> _Fragment:
        """Creates the positions of a node, and the transitions between them."""
        self._spend(4)
        if depth > _MAX_DEPTH:
            raise TooLargeError
        match node:
            case Text():
                return self._build_text(node)
            case Characters(ranges):
                self._spend(len(ranges))
                return _fragment_of(_Position(_first_bytes(ranges)))
            case Token():
                return _fragment_of(_Position(frozenset([_TOKEN_MARK])))
            case Reference(name) if node in self._regular:
                return self._build(self._rules[name], depth + 1)
            case Reference(name):
                after_return = _Position()
                self._link([self._exits[name]], [after_return], node)
                entry = self._entries[name]
                return _Fragment([entry], [after_return], is_optional=False)
            case Sequence(items):
                parts = [self._build(item, depth + 1) for item in items]
                return self._concatenate(parts, node)
            case Choice(items):
                parts = [self._build(item, depth + 1) for item in items]
                return self._alternate(parts)
            case Repeat(item, minimum, maximum):
                part = self._build(item, depth + 1)
                if maximum != 1:
                    self._link(part.last, part.first, node)
                return part._replace(is_optional=part.is_optional or minimum == 0)

    def _build_text(self, node: Text) -> _Fragment:
        self._spend(len(node.text))
        first_bytes = [character.encode()[0] for character in node.text]
        positions = [_Position(frozenset([byte])) for byte in first_bytes]
        for position, following in pairwise(positions):
            position.transitions.append(_Transitions(node, [following]))
        return _Fragment(positions[:1], positions[-1:], is_optional=not node.text)

    def _concatenate(self, parts: list[_Fragment], owner: Node) -> _Fragment:
        joined = _Fragment([], [], is_optional=True)
        for part in parts:
            self._link(joined.last, part.first, owner)
            first = joined.first + part.first if joined.is_optional else joined.first
            last = joined.last + part.last if part.is_optional else part.last
            self._spend(1 + len(first) // 16)
            joined = _Fragment(first, last, joined.is_optional and part.is_optional)
        return joined

    def _alternate(self, parts: list[_Fragment]) -> _Fragment:
        first = []
        last = []
        for part in parts:
            first += part.first
            last += part.last
        self._spend(len(first) + len(last))
        return _Fragment(first, last, any(part.is_optional for part in parts))

    def _link(
        self, sources: list[_Position], targets: list[_Position], owner: Node
    ) -> None:
        """Adds a transition from each of the sources to each of the targets."""
        self._spend(len(sources))
        transitions = _Transitions(owner, targets)
        for source in sources:
            source.transitions.append(transitions)

    def _spend(self, work: int) -> None:
        """Counts work against the limit. Callers weigh it roughly by its time."""
        self._work += work
        if self._work > _MAX_WORK:
            raise TooLargeError


def _fragment_of(position: _Position) -> _Fragment:
    return _Fragment([position], [position], is_optional=False)


def _first_bytes(ranges: tuple[CodePointRange, ...]) -> frozenset[int]:
    """Returns the bytes that the characters in these ranges start with in UTF-8.

    The lexer reads bytes, so at first it cannot tell apart characters that start alike.
    """
    first_bytes: set[int] = set()
    for low, high in ranges:
        lowest_byte = chr(low).encode()[0]
        highest_byte = chr(high).encode()[0]
        first_bytes.update(range(lowest_byte, highest_byte + 1))
    return frozenset(first_bytes)
