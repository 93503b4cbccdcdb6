"""Rewrites a grammar to suit a lexer and an Earley parser, keeping its language."""

from itertools import groupby
from typing import NamedTuple

from typica.grammars.gbnf.nodes import (
    ROOT,
    Characters,
    Choice,
    CodePointRange,
    GbnfError,
    Node,
    Reference,
    Repeat,
    RuleSet,
    Sequence,
    Text,
    choice,
    parents_of,
    propagate_up,
    regular_nodes,
    sequence,
    walk,
)


def simplify(rules: RuleSet) -> RuleSet:
    """Returns rules that match the same texts, and are easier for llguidance."""
    rules = _without_dead_ends(rules)
    rules = _reachable_rules(rules)
    rules = {name: _tail_recursion_as_loop(name, body) for name, body in rules.items()}
    regular = regular_nodes(rules)
    grouped: dict[Node, Node] = {}
    return {
        name: _group_regular_runs(body, regular, grouped)
        for name, body in rules.items()
    }


def _without_dead_ends(rules: RuleSet) -> RuleSet:
    """Keeps only the *productive* nodes, which are those that match some text.

    A reply that entered any other node could never end.
    """
    productive = propagate_up(parents_of(rules), _productive_children_needed)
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
    """Rebuilds a productive node without the parts of it that are not."""
    match node:
        case Sequence(items):
            return _merge_texts([_prune(item, productive) for item in items])
        case Choice(items):
            kept = [_prune(item, productive) for item in items if item in productive]
            return _merge_characters(kept)
        case Repeat(item, minimum, maximum):
            if maximum == 0 or item not in productive:
                return Text("")
            return Repeat(_prune(item, productive), minimum, maximum)
    return node


def _merge_texts(items: list[Node]) -> Node:
    """Returns a sequence of the items in which neighbouring literals are merged.

    llguidance may fail on a choice that spells one text in two ways.
    """
    merged: list[Node] = []
    for is_literal, run in groupby(items, lambda item: _literal_text(item) is not None):
        if is_literal:
            texts = [_literal_text(item) or "" for item in run]
            merged.append(Text("".join(texts)))
        else:
            merged += run
    return sequence(merged)


def _literal_text(node: Node) -> str | None:
    """Returns the text of a literal or of a class of one character, or else None."""
    match node:
        case Text(text):
            return text
        case Characters([(low, high)]) if low == high:
            return chr(low)
    return None


def _merge_characters(alternatives: list[Node]) -> Node:
    """Returns a choice in which the single characters are merged into one class.

    llguidance may fail on classes that overlap in nested choices.
    """
    ranges: list[CodePointRange] = []
    others: list[Node] = []
    for item in alternatives:
        if isinstance(item, Characters):
            ranges += item.ranges
        elif isinstance(item, Text) and len(item.text) == 1:
            code_point = ord(item.text)
            ranges.append(CodePointRange(code_point, code_point))
        else:
            others.append(item)
    if not ranges:
        return choice(others)
    return choice([Characters(tuple(ranges)), *others])


def _reachable_rules(rules: RuleSet) -> RuleSet:
    reached = {ROOT: rules[ROOT]}
    pending = [ROOT]
    while pending:
        for node in walk(rules[pending.pop()]):
            if isinstance(node, Reference) and node.name not in reached:
                reached[node.name] = rules[node.name]
                pending.append(node.name)
    return reached


class _Paths(NamedTuple):
    """The ways through a node, divided by whether they end by calling its rule."""

    loops: list[Node]
    """The ways that end in such a call, with the call left off."""
    exits: list[Node]
    """All other ways."""


def _tail_recursion_as_loop(name: str, body: Node) -> Node:
    """Rewrites `a ::= x a | y` as `a ::= x* y`.

    Right recursion costs an Earley parser more with each turn.
    """
    paths = _split_paths(body, name)
    if not paths.loops:
        return body
    loop = Repeat(choice(paths.loops), minimum=0, maximum=None)
    return Sequence((loop, choice(paths.exits)))


def _split_paths(node: Node, name: str) -> _Paths:
    """Divides the ways through a node of the rule `name` into loops and exits."""
    paths = _Paths(loops=[], exits=[])
    match node:
        case Reference() if node.name == name:
            paths.loops.append(Text(""))
        case Sequence(items):
            *leading, last = items
            tail = _split_paths(last, name)
            if tail.loops:
                paths.loops.append(Sequence((*leading, choice(tail.loops))))
            if tail.exits:
                paths.exits.append(Sequence((*leading, choice(tail.exits))))
        case Choice(items):
            for item in items:
                branch = _split_paths(item, name)
                paths.loops.extend(branch.loops)
                paths.exits.extend(branch.exits)
        case Repeat(item, minimum=0, maximum=1):
            paths = _split_paths(item, name)
            paths.exits.append(Text(""))
    if not paths.loops:
        return _Paths(loops=[], exits=[node])
    return paths


def _group_regular_runs(
    node: Node, regular: set[Node], grouped: dict[Node, Node]
) -> Node:
    """Gives regular neighbours in a sequence their own node, which can be one lexeme.

    `grouped` remembers each result, so that a node with several parents stays shared.
    """
    if node in regular:
        return node
    if node in grouped:
        return grouped[node]
    result = node
    match node:
        case Sequence(items):
            parts: list[Node] = []
            for is_regular, run in groupby(items, lambda item: item in regular):
                members = [_group_regular_runs(item, regular, grouped) for item in run]
                if is_regular:
                    parts.append(sequence(members))
                else:
                    parts += members
            result = sequence(parts)
        case Choice(items):
            options = [_group_regular_runs(item, regular, grouped) for item in items]
            result = choice(options)
        case Repeat(item, minimum, maximum):
            repeated = _group_regular_runs(item, regular, grouped)
            result = Repeat(repeated, minimum, maximum)
    grouped[node] = result
    return result
