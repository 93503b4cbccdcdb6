"""Writes the syntax tree of a GBNF grammar as Lark.

In Lark, a name in capitals belongs to the lexer, and any other name to the parser.
"""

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
from typica.grammars.lark import character_class, literal

_OPERATORS = {(0, None): "*", (1, None): "+", (0, 1): "?"}


def write_lark(rules: RuleSet, parsed: set[Node]) -> str:
    """Returns Lark in which the parser matches `parsed`, and the lexer the rest."""
    return _Writer(rules, parsed).write()


class _Writer:
    """Collects the lines of a Lark grammar.

    Rules are numbered, since names that differ in GBNF may clash in Lark. Groups become
    numbered rules too, since Lark limits how deeply they nest.
    """

    def __init__(self, rules: RuleSet, parsed: set[Node]) -> None:
        self._rules = rules
        self._parsed = parsed
        self._rule_names: dict[str, str] = {}
        for index, (name, body) in enumerate(rules.items()):
            prefix = "r" if body in parsed else "R"
            self._rule_names[name] = f"{prefix}{index}"
        self._group_names: dict[tuple[str, str], str] = {}
        self._symbols: dict[Node, str] = {}
        self._lines: list[str] = []

    def write(self) -> str:
        for name, body in self._rules.items():
            expansion = self._expansion(body)
            self._lines.append(f"{self._rule_names[name]}: {expansion}")
        return "\n".join([f"start: {self._rule_names[ROOT]}", *self._lines])

    def _expansion(self, node: Node) -> str:
        """Returns the right-hand side of a Lark rule that matches the node."""
        match node:
            case Text(text) if node in self._parsed:
                return " ".join(literal(character) for character in text)
            case Text(text):
                return literal(text)
            case Characters(ranges):
                return character_class(ranges)
            case Token(spelling):
                return spelling
            case Reference(name):
                return self._rule_names[name]
            case Sequence(items):
                return " ".join(map(self._symbol, items))
            case Choice():
                return self._choice_expansion(node)
            case Repeat(item, minimum, maximum):
                return self._symbol(item) + _repeat_operator(minimum, maximum)

    def _choice_expansion(self, node: Choice) -> str:
        lexemes = [item for item in node.items if item not in self._parsed]
        parsed = [item for item in node.items if item in self._parsed]
        lexeme_symbols = list(map(self._symbol, lexemes))
        parsed_symbols = list(map(self._symbol, parsed))
        if node in self._parsed and len(lexemes) > 1:
            # The parser limits its number of alternatives, so the lexemes become one.
            lexeme_symbols = [self._define_group("G", "|".join(lexeme_symbols))]
        return "|".join(lexeme_symbols + parsed_symbols)

    def _symbol(self, node: Node) -> str:
        """Returns a single symbol for the node, and defines a group if it needs one."""
        if node not in self._symbols:
            symbol = self._expansion(node)
            is_one_literal = isinstance(node, Text) and node not in self._parsed
            is_one_symbol = is_one_literal or isinstance(node, Token | Reference)
            if not is_one_symbol:
                prefix = "g" if node in self._parsed else "G"
                symbol = self._define_group(prefix, symbol)
            self._symbols[node] = symbol
        return self._symbols[node]

    def _define_group(self, prefix: str, expansion: str) -> str:
        """Returns the name of a rule with this expansion, and adds it if it is new."""
        key = (prefix, expansion)
        if key not in self._group_names:
            name = f"{prefix}{len(self._group_names)}"
            self._group_names[key] = name
            self._lines.append(f"{name}: {expansion}")
        return self._group_names[key]


def _repeat_operator(minimum: int, maximum: int | None) -> str:
    if (minimum, maximum) in _OPERATORS:
        return _OPERATORS[minimum, maximum]
    if maximum is None:
        return f"{{{minimum},}}"
    return f"{{{minimum},{maximum}}}"
