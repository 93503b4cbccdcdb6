"""Renders a conversation with the model's template, and tokenizes it so that message text stays text."""

import inspect
import itertools
import re
import secrets
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerFast

from typica.errors import RequestError, TypicaError, first_line
from typica.text.message_spans import MARK, MessageMarker, Span
from typica.text.prompts import Encoded, PromptEncoder, TooManyTokens

Message = dict[str, Any]

# Texts that pass through a template unharmed, and that no client can guess.
_BREAK, _PROBE = (f"{secrets.randbits(96):032d}" for _ in range(2))
_TRIAL_ROLES = [["user"], ["system", "user"], ["user", "assistant", "user"]]
_THINKING_TAGS = {
    "<think>",
    "</think>",
}  # templates look for these in what the model said earlier
_WINDOW = (
    2**16
)  # characters that are searched at a time: a search holds the interpreter


class ChatTemplate:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        encoder: PromptEncoder,
        override: str | None,
    ) -> None:
        self._tokenizer, self._encoder, self._override = tokenizer, encoder, override
        templates = (tokenizer.chat_template or "") if override is None else override
        self.source: str = (
            "".join(templates.values()) if isinstance(templates, dict) else templates
        )
        # Some models mark turns with added tokens that they do not call special.
        controls = {
            added.content
            for added in tokenizer.added_tokens_decoder.values()
            if added.special or (added.content.strip() and added.content in self.source)
        }
        self._controls = _Controls(controls)
        self._controls_in_reply = _Controls(controls - _THINKING_TAGS)
        self._separator = tokenizer.eos_token or min(controls, default="")
        self._reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            "messages",
            "self",
            "conversations",
        }
        if self.source or override is not None:
            self._require_messages_shown()

    @cached_property
    def shows_tools(self) -> bool:
        parameters = {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "x"}},
        }
        tool = {
            "type": "function",
            "function": {"name": _PROBE, "description": "x", "parameters": parameters},
        }
        return _PROBE in self._render(
            [{"role": "user", "content": "x"}], [tool], {}, continues=False
        )

    def encode(
        self,
        messages: list[Message],
        limit: int,
        *,
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        continues: bool = False,
        prompts_reply: bool = True,
        for_dropout: bool = False,
    ) -> Encoded:
        """A control token that a client typed is cut in two, so that the tokenizer cannot see it."""
        if reserved := self._reserved.intersection(variables or ()):
            raise RequestError(
                f"chat_template_kwargs cannot set `{min(reserved)}`.",
                "chat_template_kwargs",
            )
        allowance = _Allowance(limit)
        messages = [self._disarm(message, allowance) for message in messages]
        tools, variables = self._controls.broken([tools, variables or {}], allowance)
        render = partial(
            self._render,
            tools=tools,
            variables=variables or {},
            continues=continues,
            prompts_reply=prompts_reply,
        )
        rendered = render(messages)

        # The cut is a real special token while the text is tokenized, and is dropped afterwards.
        parts = rendered.split(_BREAK)
        part_ends = itertools.accumulate(
            len(part) + len(self._separator) for part in parts[:-1]
        )
        cuts = {end - len(self._separator) for end in part_ends}
        encoding = self._encoder.encoding(
            self._separator.join(parts), limit + len(cuts)
        )
        ids = encoding.ids
        spans = self._message_spans(messages, render, rendered) if for_dropout else []
        words: list[int | None] = [None] * len(ids)
        for index in _tokens_within(encoding.offsets, spans) if spans else ():
            words[index] = encoding.token_to_word(index)
        if cuts:
            separator, offsets = (
                self._tokenizer.convert_tokens_to_ids(self._separator),
                encoding.offsets,
            )
            kept = [
                i
                for i, token in enumerate(ids)
                if token != separator or offsets[i][0] not in cuts
            ]
            ids, words = [ids[i] for i in kept], [words[i] for i in kept]
        return Encoded(ids, words, "".join(parts))

    def _require_messages_shown(self) -> None:
        """A template may refuse a conversation, since the client is told. It may not leave a message out."""
        if self._override is None:
            name = "The model's chat template"
            remedy = "start with --chat-template and a file that has a working one"
        else:
            name = "The --chat-template file"
            remedy = "correct it, or leave the option out"
        if not self.source.strip():
            raise TypicaError(f"{name} is empty: {remedy}.")
        for roles in _TRIAL_ROLES:
            messages = [
                {"role": role, "content": f"{_PROBE}{turn}"}
                for turn, role in enumerate(roles)
            ]
            try:
                rendered = self._render(messages, None, {}, continues=False)
            except RequestError as error:
                if isinstance(cause := error.__context__, TemplateSyntaxError):
                    raise TypicaError(
                        f"{name} is not valid Jinja at line {cause.lineno} ({first_line(cause)}): {remedy}."
                    ) from None
                continue
            for message in messages:
                if message["content"] not in rendered:
                    raise TypicaError(
                        f"{name} leaves out the text of {message['role']} messages: {remedy}."
                    )

    def _message_spans(
        self,
        messages: list[Message],
        render: Callable[[list[Message]], str],
        rendered: str,
    ) -> list[Span]:
        """Where the messages' own text stands in the prompt, as it is tokenized."""
        marker = MessageMarker(_THINKING_TAGS)
        marked = render(
            [
                message | {"content": marker.marked(message["content"])}
                for message in messages
            ]
        )
        spans = marker.spans(marked, rendered)
        breaks = [match.start() for match in re.finditer(_BREAK, rendered)]
        shrinkage = len(_BREAK) - len(self._separator)

        def as_tokenized(position: int) -> int:
            return position - shrinkage * bisect_left(breaks, position)

        return [Span(as_tokenized(start), as_tokenized(end)) for start, end in spans]

    def _disarm(self, message: Message, allowance: "_Allowance") -> Message:
        role = message["role"]
        controls = self._controls_in_reply if role == "assistant" else self._controls
        message = controls.broken(message, allowance)
        if role == "developer" and "developer" not in self.source:
            message["role"] = "system"
        return message

    def _render(
        self,
        messages: list[Message],
        tools: Any,
        variables: dict[str, Any],
        *,
        continues: bool,
        prompts_reply: bool = True,
    ) -> str:
        if not self.source:
            raise RequestError(
                "This model has no chat template: use /v1/completions, "
                "or start the server with --chat-template.",
                "messages",
            )
        try:
            rendered = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._override,
                add_generation_prompt=prompts_reply and not continues,
                continue_final_message=continues,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            reason = MARK.sub("", str(error)).replace(_BREAK, "")[:500]
            raise RequestError(
                f"The chat template refused the conversation: {reason}", "messages"
            ) from None
        return str(rendered)


class _Allowance:
    """Counts a conversation's breaks as they are made. Each follows a token, and is 32 characters long."""

    def __init__(self, tokens: int) -> None:
        self._tokens, self._breaks = tokens, 0

    def spend(self) -> None:
        self._breaks += 1
        if self._breaks > self._tokens:
            raise TooManyTokens(self._tokens, is_exact=False)


class _Controls:
    def __init__(self, tokens: set[str]) -> None:
        branches = _by_first_character(token for token in tokens if len(token) > 1)
        self._first_character = re.compile(
            "|".join(f"{first}(?={_any_of(rests)})" for first, rests in branches)
            or "(?!)"
        )
        self._longest = max(map(len, tokens), default=0)

    def broken(self, value: Any, allowance: _Allowance) -> Any:
        """With a break after the first character of each control token, where they overlap too."""
        if isinstance(value, dict):
            return {
                self.broken(key, allowance): self.broken(item, allowance)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.broken(item, allowance) for item in value]
        if not isinstance(value, str) or (
            len(value) <= _WINDOW and not self._first_character.search(value)
        ):
            return value
        cuts = [0]
        for start in range(0, len(value), _WINDOW):
            for match in self._first_character.finditer(
                value, start, start + _WINDOW + self._longest
            ):
                if match.start() < start + _WINDOW:  # the rest are the next window's
                    allowance.spend()
                    cuts.append(match.end())
        return _BREAK.join(
            value[start:end] for start, end in itertools.pairwise([*cuts, len(value)])
        )


def _any_of(words: list[str]) -> str:
    """A pattern that reads a shared beginning once: some models have hundreds of look-alike tokens."""
    if "" in words:
        return ""
    branches = [first + _any_of(rests) for first, rests in _by_first_character(words)]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _by_first_character(words: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Each first character as a pattern, with what follows it."""
    for first, group in itertools.groupby(sorted(words), lambda word: word[0]):
        yield re.escape(first), [word[1:] for word in group]


def _tokens_within(offsets: list[tuple[int, int]], spans: list[Span]) -> Iterator[int]:
    """The tokens that end inside a span. Both lists are in order."""
    remaining = iter(spans)
    start, end = next(remaining)
    for index, (_, token_end) in enumerate(offsets):
        while token_end > end:
            start, end = next(remaining, (sys.maxsize, sys.maxsize))
        if token_end > start:
            yield index
