"""Rewrites a grammar into one of the same language that suits a lexer and an Earley parser."""

from itertools import groupby
from typing import NamedTuple

from typica.grammars.gbnf.nodes import (
    ROOT,
    Characters,
    Choice,
    GbnfError,
    Node,
    Reference,
    Repeat,
    RuleSet,
    Sequence,
    Text,
    choice,
    parents_of,
    regular_nodes,
    sequence,
    settle,
    walk,
)


def simplify(rules: RuleSet) -> RuleSet:
    rules = _reachable(_without_dead_ends(rules))
    rules = {name: _tail_recursion_as_loop(name, body) for name, body in rules.items()}
    regular = regular_nodes(rules)
    grouped: dict[Node, Node] = {}
    return {
        name: _group_regular_runs(body, regular, grouped)
        for name, body in rules.items()
    }


def _without_dead_ends(rules: RuleSet) -> RuleSet:
    """Drops whatever matches no text, since a reply that entered it could never end."""
    parents = parents_of(rules)
    productive = settle(
        {node: _productive_children_needed(node) for node in parents}, parents
    )
    if rules[ROOT] not in productive:
        raise GbnfError(f"no text matches `{ROOT}`")
    return {
        name: _prune(body, productive)
        for name, body in rules.items()
        if body in productive
    }


def _productive_children_needed(node: Node) -> int:
    match node:
        case Sequence(items):
            return len(items)
        case Choice() | Reference() | Characters(ranges=()):
            return 1
        case Repeat(minimum=minimum):
            return min(minimum, 1)
    return 0


def _prune(node: Node, productive: set[Node]) -> Node:
    match node:
        case Sequence(items):
            return _merge_texts([_prune(item, productive) for item in items])
        case Choice(items):
            return _merge_characters(
                [_prune(item, productive) for item in items if item in productive]
            )
        case Repeat(item, minimum, maximum):
            if maximum == 0 or item not in productive:
                return Text("")
            return Repeat(_prune(item, productive), minimum, maximum)
    return node


def _merge_texts(items: list[Node]) -> Node:
    """Neighbouring literals become one. llguidance may fail on a choice that spells one text in two ways."""
    merged: list[Node] = []
    for is_text, run in groupby(items, lambda item: _only_text(item) is not None):
        members = list(run)
        if is_text:
            members = [Text("".join(filter(None, map(_only_text, members))))]
        merged += members
    return sequence(merged)


def _only_text(node: Node) -> str | None:
    match node:
        case Text(text):
            return text
        case Characters([(low, high)]) if low == high:
            return chr(low)
    return None


def _merge_characters(alternatives: list[Node]) -> Node:
    """Single characters become one class. llguidance may fail on classes that overlap in nested choices."""
    ranges: list[tuple[int, int]] = []
    others: list[Node] = []
    for item in alternatives:
        if isinstance(item, Characters):
            ranges += item.ranges
        elif isinstance(item, Text) and len(item.text) == 1:
            ranges.append((ord(item.text), ord(item.text)))
        else:
            others.append(item)
    return choice([Characters(tuple(ranges)), *others] if ranges else others)


def _reachable(rules: RuleSet) -> RuleSet:
    reached = {ROOT: rules[ROOT]}
    pending = [ROOT]
    while pending:
        for node in walk(rules[pending.pop()]):
            if isinstance(node, Reference) and node.name not in reached:
                reached[node.name] = rules[node.name]
                pending.append(node.name)
    return reached


class _Paths(NamedTuple):
    """The ways through a node: those that end by calling its own rule, less that call, and the others."""

    loops: list[Node]
    exits: list[Node]


def _tail_recursion_as_loop(name: str, body: Node) -> Node:
    """`a ::= x a | y` becomes `a ::= x* y`. Right recursion costs an Earley parser more with each turn."""
    paths = _paths(body, name)
    if not paths.loops:
        return body
    return Sequence((Repeat(choice(paths.loops), 0, None), choice(paths.exits)))


def _paths(node: Node, name: str) -> _Paths:
    paths = _Paths([], [])
    match node:
        case Reference() if node.name == name:
            paths.loops.append(Text(""))
        case Sequence(items):
            tail = _paths(items[-1], name)
            if tail.loops:
                paths.loops.append(Sequence((*items[:-1], choice(tail.loops))))
            if tail.exits:
                paths.exits.append(Sequence((*items[:-1], choice(tail.exits))))
        case Choice(items):
            for item in items:
                branch = _paths(item, name)
                paths.loops.extend(branch.loops)
                paths.exits.extend(branch.exits)
        case Repeat(item, 0, 1):
            paths = _paths(item, name)
            paths.exits.append(Text(""))
    return paths if paths.loops else _Paths([], [node])


def _group_regular_runs(
    node: Node, regular: set[Node], grouped: dict[Node, Node]
) -> Node:
    """Gives regular neighbours in a sequence a node of their own, which may then be one lexeme."""
    if node in regular:
        return node
    if node in grouped:
        return grouped[node]
    result = node
    match node:
        case Sequence(items):
            parts: list[Node] = []
            for is_regular, run in groupby(items, regular.__contains__):
                members = [_group_regular_runs(item, regular, grouped) for item in run]
                parts += [sequence(members)] if is_regular else members
            result = sequence(parts)
        case Choice(items):
            result = choice(
                [_group_regular_runs(item, regular, grouped) for item in items]
            )
        case Repeat(item, minimum, maximum):
            result = Repeat(
                _group_regular_runs(item, regular, grouped), minimum, maximum
            )
    grouped[node] = result
    return result
