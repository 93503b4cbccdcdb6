"""Translates GBNF, llama.cpp's notation, to Lark that matches the same texts."""

from typica.grammars.gbnf.lexemes import parser_nodes
from typica.grammars.gbnf.nodes import GbnfError
from typica.grammars.gbnf.parser import parse
from typica.grammars.gbnf.simplify import simplify
from typica.grammars.gbnf.writer import write_lark

__all__ = ["GbnfError", "gbnf_to_lark"]


def gbnf_to_lark(source: str) -> str:
    """Translates a grammar, or raises a `GbnfError` that says what is wrong."""
    rules = simplify(parse(source))
    return write_lark(rules, parser_nodes(rules))
