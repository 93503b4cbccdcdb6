"""Writes a GBNF grammar in Lark, where a name in capitals is the lexer's and any other is the parser's."""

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
    return _Writer(rules, parsed).write()


class _Writer:
    """Numbers all names, since GBNF's may clash in Lark. Groups get names too, since Lark limits nesting."""

    def __init__(self, rules: RuleSet, parsed: set[Node]) -> None:
        self._rules = rules
        self._parsed = parsed
        self._rule_names = {
            name: f"r{index}" if body in parsed else f"R{index}"
            for index, (name, body) in enumerate(rules.items())
        }
        self._group_names: dict[tuple[str, str], str] = {}
        self._symbols: dict[Node, str] = {}
        self._lines: list[str] = []

    def write(self) -> str:
        for name, body in self._rules.items():
            expansion = self._expansion(body)
            self._lines.append(f"{self._rule_names[name]}: {expansion}")
        return "\n".join([f"start: {self._rule_names[ROOT]}", *self._lines])

    def _expansion(self, node: Node) -> str:
        match node:
            case Text(text):
                return (
                    " ".join(map(literal, text))
                    if node in self._parsed
                    else literal(text)
                )
            case Characters(ranges):
                return character_class(ranges)
            case Token(spelling):
                return spelling
            case Reference(name):
                return self._rule_names[name]
            case Sequence(items):
                return " ".join(map(self._symbol, items))
            case Choice(items):
                lexemes = [
                    self._symbol(item) for item in items if item not in self._parsed
                ]
                others = [self._symbol(item) for item in items if item in self._parsed]
                if node in self._parsed and len(lexemes) > 1:
                    lexemes = [
                        self._define("G", "|".join(lexemes))
                    ]  # the parser limits its alternatives
                return "|".join(lexemes + others)
            case Repeat(item, minimum, maximum):
                counts = f"{{{minimum},{'' if maximum is None else maximum}}}"
                return self._symbol(item) + _OPERATORS.get((minimum, maximum), counts)

    def _symbol(self, node: Node) -> str:
        """One symbol that stands for the node."""
        if node not in self._symbols:
            symbol = self._expansion(node)
            is_whole_text = isinstance(node, Text) and node not in self._parsed
            if not is_whole_text and not isinstance(node, Token | Reference):
                symbol = self._define("g" if node in self._parsed else "G", symbol)
            self._symbols[node] = symbol
        return self._symbols[node]

    def _define(self, prefix: str, expansion: str) -> str:
        if (prefix, expansion) not in self._group_names:
            name = f"{prefix}{len(self._group_names)}"
            self._group_names[prefix, expansion] = name
            self._lines.append(f"{name}: {expansion}")
        return self._group_names[prefix, expansion]
