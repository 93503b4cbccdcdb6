"""Divides a grammar between llguidance's lexer and its parser.

The lexer matches regular expressions, called *lexemes*, and is about a hundred times
faster than the parser. But it is greedy: while any lexeme can take the next byte, none
may end. With `[^\\n]+` as a lexeme, a `"."` after it would never be reached. So a node
stays in a lexeme only if it cannot read a byte at which another reading of the same
text starts a new lexeme.
"""

from typica.grammars.gbnf.automaton import Automaton, TooLargeError
from typica.grammars.gbnf.nodes import (
    ROOT,
    Node,
    Repeat,
    RuleSet,
    Sequence,
    Text,
    parents_of,
    regular_nodes,
)


def parser_nodes(rules: RuleSet) -> set[Node]:
    """Returns the nodes that the parser must match. All others belong to lexemes."""
    regular = regular_nodes(rules)
    if rules[ROOT] in regular:
        # The whole grammar is one lexeme, so there is nothing for it to run into.
        return set()

    # A node that goes to the parser takes along its parents, and the nodes that it
    # conflicts with.
    takes_along = parents_of(rules)
    pending = [node for node in takes_along if node not in regular]
    try:
        for first, *others in Automaton(rules, regular).conflicts():
            for other in others:
                takes_along[first].append(other)
                takes_along[other].append(first)
    except TooLargeError:
        # Lexemes of one character are slow, but never too greedy.
        pending += [node for node in regular if _joins_characters(node)]

    parsed = set(pending)
    while pending:
        for node in takes_along[pending.pop()]:
            if node not in parsed:
                parsed.add(node)
                pending.append(node)
    return parsed


def _joins_characters(node: Node) -> bool:
    """Says whether the node itself can put one character after another."""
    if isinstance(node, Text):
        return len(node.text) > 1
    return isinstance(node, Sequence | Repeat)
