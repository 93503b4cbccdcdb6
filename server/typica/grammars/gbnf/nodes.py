"""Defines the syntax tree of a GBNF grammar, and ways to traverse it.

Nodes compare by identity, so a set can hold one node and not another that looks alike.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

ROOT = "root"


class GbnfError(Exception):
    """The grammar cannot be used. The message says why."""


class CodePointRange(NamedTuple):
    """A range of code points that includes both of its ends."""

    low: int
    high: int


@dataclass(frozen=True, eq=False)
class Text:
    """Matches exactly this text, which may be empty."""

    text: str


@dataclass(frozen=True, eq=False)
class Characters:
    """Matches one character from these ranges. With no ranges, it never matches."""

    ranges: tuple[CodePointRange, ...]


@dataclass(frozen=True, eq=False)
class Token:
    """Matches one token, written as `<think>` or `<[1000]>` in both GBNF and Lark."""

    spelling: str


@dataclass(frozen=True, eq=False)
class Reference:
    """Matches what the rule of this name matches."""

    name: str


@dataclass(frozen=True, eq=False)
class Sequence:
    """Matches each of its items in turn."""

    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    """Matches any one of its items."""

    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    """Matches its item several times. A `maximum` of None sets no limit."""

    item: "Node"
    minimum: int
    maximum: int | None


Node = Text | Characters | Token | Reference | Sequence | Choice | Repeat
RuleSet = dict[str, Node]
"""The body of each rule, by the rule's name."""


def sequence(items: list[Node]) -> Node:
    """Returns the simplest node that matches each of the items in turn."""
    if not items:
        return Text("")
    return items[0] if len(items) == 1 else Sequence(tuple(items))


def choice(items: list[Node]) -> Node:
    """Returns the simplest node that matches any one of the items."""
    return items[0] if len(items) == 1 else Choice(tuple(items))


def children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Sequence | Choice):
        return node.items
    if isinstance(node, Repeat):
        return (node.item,)
    return ()


def walk(body: Node) -> Iterator[Node]:
    """Yields each node of a rule's body once, without following references."""
    seen = {body}
    pending = [body]
    while pending:
        node = pending.pop()
        yield node
        for child in children(node):
            if child not in seen:
                seen.add(child)
                pending.append(child)


def parents_of(rules: RuleSet) -> dict[Node, list[Node]]:
    """Maps each node to its parents. A reference is a parent of its rule's body."""
    parents: dict[Node, list[Node]] = {}
    for body in rules.values():
        for node in walk(body):
            parents[node] = []
    for node in parents:
        if isinstance(node, Reference):
            parents[rules[node.name]].append(node)
        for child in children(node):
            parents[child].append(node)
    return parents


def regular_nodes(rules: RuleSet) -> set[Node]:
    """Returns the *regular* nodes, which lead to no recursion and to no token.

    Each of them can be written as a regular expression.
    """
    return propagate_up(parents_of(rules), _regular_children_needed)


def _regular_children_needed(node: Node) -> int:
    # A reference needs its rule's body. A token has no child, so it is never regular.
    if isinstance(node, Reference | Token):
        return 1
    return len(children(node))


def propagate_up(
    parents: dict[Node, list[Node]], children_needed: Callable[[Node], int]
) -> set[Node]:
    """Returns the nodes that have a property which passes from children to parents.

    A node has the property once `children_needed(node)` of its children have it.
    """
    still_needed = {node: children_needed(node) for node in parents}
    pending = [node for node, count in still_needed.items() if count == 0]
    found = set(pending)
    while pending:
        for parent in parents[pending.pop()]:
            still_needed[parent] -= 1
            if still_needed[parent] == 0:
                found.add(parent)
                pending.append(parent)
    return found
