"""Joins a reply's thinking, answer and tool calls into the source of one grammar."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from typica.grammars.lark import literal
from typica.grammars.rules import Rules, arguments_rules
from typica.text.parsing import TOOL_CALL_CLOSE, TOOL_CALL_OPEN, ThinkingTags


class ReplyGrammarBuilder:
    """Collects the forms that a reply may take, and writes a grammar that allows each.

    A *form* is an answer in some format, or tool calls. The main grammar is in Lark.
    It refers by name to a subgrammar for each format and for each tool's arguments.
    """

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._subgrammars: list[Rules] = []
        self._lark_rules: list[str] = []
        self._forms: list[str] = []

    def allow(self, rules: Rules) -> None:
        """Allows an answer that follows these rules."""
        self._forms.append(self._add_subgrammar(rules))

    def allow_tool_calls(
        self,
        schemas: Mapping[str, Mapping[str, Any]],
        *,
        several: bool,
        allow_text: bool,
    ) -> None:
        """Allows calls of the named tools, each with arguments that fit its schema.

        With `several`, more calls may follow the first. With `allow_text`, free text
        may come before the calls or in their place.
        """
        self._add_call_rule(schemas)
        opening = self._tag(TOOL_CALL_OPEN)
        more_calls = f'("\\n" {opening} call)*' if several else ""
        if allow_text:
            self._lark_rules.append(f"PROSE: {_text_without(TOOL_CALL_OPEN)}")
            preamble = self._add_text_rule("preamble", end_tag=TOOL_CALL_OPEN)
            self._forms.append("PROSE")
            self._forms.append(f"{preamble} call {more_calls}")
        else:
            self._forms.append(f"{opening} call {more_calls}")

    def source(self, thinking: ThinkingTags | None = None) -> str | None:
        """Returns the grammar as JSON, or None if the reply is not constrained."""
        if not self._forms:
            return None
        thought = "" if thinking is None else self._add_thinking(thinking)
        forms = " | ".join(self._forms)
        lark = "\n".join([f"start: {thought} ({forms})", *self._lark_rules])
        main_grammar = {"name": "reply", "lark_grammar": lark}
        return json.dumps({"grammars": [main_grammar, *self._subgrammars]})

    def _add_call_rule(self, schemas: Mapping[str, Mapping[str, Any]]) -> None:
        """Adds the rule `call`, which matches one call from after its opening tag."""
        calls = []
        for name, schema in schemas.items():
            head = literal(f'\n{{"name": "{name}", "arguments": ')
            arguments = self._add_subgrammar(arguments_rules(name, schema))
            calls.append(f"{head} {arguments}")
        any_call = " | ".join(calls)
        closing = self._tag(TOOL_CALL_CLOSE)
        self._lark_rules.append(f'call: ({any_call}) "}}\\n" {closing}')

    def _add_thinking(self, thinking: ThinkingTags) -> str:
        """Adds the rules for thinking, and returns the Lark that uses them."""
        text = self._add_text_rule("thought", end_tag=thinking.close)
        thought = f"{text} /\\n{{1,2}}/?"
        if thinking.opened_in_prompt:
            return thought
        return f"({self._tag(thinking.open)} {thought})?"

    def _add_subgrammar(self, rules: Rules) -> str:
        """Adds a subgrammar, and returns the Lark that refers to it."""
        name = f"part{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, **rules})
        return f"@{name}"

    def _add_text_rule(self, name: str, end_tag: str) -> str:
        """Adds a rule for any text through the first `end_tag`, and returns `name`."""
        if end_tag in self._added_tokens:
            lexeme = name.upper()
            self._lark_rules.append(f"{name}: {lexeme}? {self._tag(end_tag)}")
            self._lark_rules.append(f"{lexeme}: {_text_without(end_tag)}")
        else:
            self._lark_rules.append(f"{name}[lazy]: /(?s:.*)/ {literal(end_tag)}")
        return name

    def _tag(self, tag: str) -> str:
        """Returns Lark for a tag: its token if it has one, and otherwise its text."""
        if tag in self._added_tokens:
            return f"<[{self._added_tokens[tag]}]>"
        return literal(tag)


def _text_without(tag: str) -> str:
    """Returns Lark for any text that does not contain the tag."""
    pattern = regex_to_lark(re.escape(tag), "")
    return f"/(?s:.*)/ & ~/(?s:.*){pattern}(?s:.*)/"
