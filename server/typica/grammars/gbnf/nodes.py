"""The syntax tree of a GBNF grammar. Nodes compare by identity, so that each can be marked in a set."""

from collections.abc import Iterator
from dataclasses import dataclass

ROOT = "root"


class GbnfError(Exception):
    """The grammar cannot be used. The message says why."""


@dataclass(frozen=True, eq=False)
class Text:
    text: str


@dataclass(frozen=True, eq=False)
class Characters:
    """One character from these ranges of code points, which include their ends. With none, no match."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Token:
    """One whole token, written as `<think>` or `<[1000]>` in both GBNF and Lark."""

    spelling: str


@dataclass(frozen=True, eq=False)
class Reference:
    name: str


@dataclass(frozen=True, eq=False)
class Sequence:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Node"
    minimum: int
    maximum: int | None


Node = Text | Characters | Token | Reference | Sequence | Choice | Repeat
RuleSet = dict[str, Node]


def sequence(items: list[Node]) -> Node:
    if not items:
        return Text("")
    return items[0] if len(items) == 1 else Sequence(tuple(items))


def choice(items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else Choice(tuple(items))


def children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Sequence | Choice):
        return node.items
    return (node.item,) if isinstance(node, Repeat) else ()


def walk(body: Node) -> Iterator[Node]:
    """Each node of one rule, once."""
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
    """The nodes that directly hold each node. A rule's body is held by the references to it."""
    parents: dict[Node, list[Node]] = {
        node: [] for body in rules.values() for node in walk(body)
    }
    for node in parents:
        held = (rules[node.name],) if isinstance(node, Reference) else children(node)
        for child in held:
            parents[child].append(node)
    return parents


def regular_nodes(rules: RuleSet) -> set[Node]:
    """The nodes that lead to no recursion and no token, and so are regular expressions."""
    parents = parents_of(rules)
    waiting = {
        node: 1 if isinstance(node, Reference | Token) else len(children(node))
        for node in parents
    }
    return settle(waiting, parents)


def settle(waiting: dict[Node, int], parents: dict[Node, list[Node]]) -> set[Node]:
    """The nodes with a property, which each has once `waiting[node]` of the nodes that it holds have it."""
    settled = [node for node, count in waiting.items() if count == 0]
    for node in settled:  # the list grows as it is read
        for parent in parents[node]:
            waiting[parent] -= 1
            if waiting[parent] == 0:
                settled.append(parent)
    return set(settled)
