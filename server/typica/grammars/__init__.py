"""Constrained decoding with llguidance: JSON Schema, regex, GBNF, Lark and tool calls.

The package is divided between three processes.

The HTTP process writes grammars. `rules` turns each format that a request may ask for
into llguidance's notation, with the help of `json_schema`, `gbnf` and `lark`. Then
`reply_grammar` joins them into the *source* of one grammar, a string of JSON that goes
to the engine. Only this part is exported here, and it must not import torch.

The engine's process compiles that source in `compiler`. For each token of a reply,
`matcher` and `unique_keys` then compute the mask of the tokens that may come next.

A trial process, in `trial`, compiles each new grammar before the engine does, so that
a grammar that crashes llguidance or never finishes cannot take the engine with it.
"""

from typica.grammars.reply_grammar import ReplyGrammarBuilder
from typica.grammars.rules import (
    Rules,
    choice_rules,
    json_rules,
    lark_or_gbnf_rules,
    regex_rules,
)

__all__ = [
    "ReplyGrammarBuilder",
    "Rules",
    "choice_rules",
    "json_rules",
    "lark_or_gbnf_rules",
    "regex_rules",
]
