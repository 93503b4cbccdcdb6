"""Joins the forms that a reply may take, and the thinking that may come first, into one grammar."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from typica.grammars.lark import literal
from typica.grammars.rules import Rules, arguments_rules
from typica.text.parsing import CALL_CLOSE, CALL_OPEN, Thinking


class ReplyGrammar:
    """Collects the forms that a reply may take."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._named: list[Rules] = []
        self._rules: list[str] = []
        self._forms: list[str] = []

    def allow(self, rules: Rules) -> None:
        self._forms.append(self._refer_to(rules))

    def allow_calls(
        self,
        schemas: Mapping[str, Mapping[str, Any]],
        *,
        several: bool,
        amid_text: bool,
    ) -> None:
        """Calls of the tools with these names, each with arguments that fit its schema."""
        heads = {
            name: literal(f'\n{{"name": "{name}", "arguments": ') for name in schemas
        }
        arguments = {
            name: self._refer_to(arguments_rules(name, schema))
            for name, schema in schemas.items()
        }
        calls = [f"{heads[name]} {arguments[name]}" for name in schemas]
        self._rules.append(
            f'call: ({" | ".join(calls)}) "}}\\n" {self._tag(CALL_CLOSE)}'
        )
        opening = self._tag(CALL_OPEN)
        more = f'("\\n" {opening} call)*' if several else ""
        if amid_text:
            self._rules.append(f"PROSE: {_anything_but(CALL_OPEN)}")
            self._forms += [
                "PROSE",
                f"{self._text_through('preamble', CALL_OPEN)} call {more}",
            ]
        else:
            self._forms.append(f"{opening} call {more}")

    def source(self, thinking: Thinking | None = None) -> str | None:
        """None if the reply is free."""
        if not self._forms:
            return None
        thought = ""
        if thinking is not None:
            thought = f"{self._text_through('thought', thinking.close)} /\\n{{1,2}}/?"
            if not thinking.has_begun:
                thought = f"({self._tag(thinking.open)} {thought})?"
        lark = "\n".join(
            [f"start: {thought} ({' | '.join(self._forms)})", *self._rules]
        )
        return json.dumps(
            {"grammars": [{"name": "reply", "lark_grammar": lark}, *self._named]}
        )

    def _refer_to(self, rules: Rules) -> str:
        name = f"part{len(self._named)}"
        self._named.append({"name": name, **rules})
        return f"@{name}"

    def _tag(self, tag: str) -> str:
        return (
            f"<[{self._added_tokens[tag]}]>"
            if tag in self._added_tokens
            else literal(tag)
        )

    def _text_through(self, name: str, tag: str) -> str:
        """A rule for any text, up to and with the first `tag`."""
        if tag in self._added_tokens:
            self._rules += [
                f"{name}: {name.upper()}? {self._tag(tag)}",
                f"{name.upper()}: {_anything_but(tag)}",
            ]
        else:
            self._rules.append(f"{name}[lazy]: /(?s:.*)/ {literal(tag)}")
        return name


def _anything_but(tag: str) -> str:
    pattern = regex_to_lark(re.escape(tag), "")
    return f"/(?s:.*)/ & ~/(?s:.*){pattern}(?s:.*)/"
