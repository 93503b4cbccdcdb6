"""Writes llguidance grammars: for an answer, for tool calls, and for the thinking that may come first."""

from typica.grammars.reply_grammar import ReplyGrammar
from typica.grammars.rules import (
    Rules,
    choice_rules,
    json_rules,
    lark_or_gbnf_rules,
    regex_rules,
)

__all__ = [
    "ReplyGrammar",
    "Rules",
    "choice_rules",
    "json_rules",
    "lark_or_gbnf_rules",
    "regex_rules",
]
