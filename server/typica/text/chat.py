"""Renders a conversation with the model's chat template, and tokenizes the result.

Only the template may write control tokens. Those that a client types are escaped before
rendering (see `control_tokens`), and end up as ordinary text.
"""

import inspect
import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from typica.errors import RequestError, TypicaError, first_line
from typica.text.control_tokens import ESCAPE_MARKER, ControlTokenEscaper, EscapeBudget
from typica.text.message_spans import MessageLocator, Span, remove_delimiters
from typica.text.prompts import PromptEncoder, TokenizedPrompt

Message = dict[str, Any]

# We hand this text to a template, and look for it in the output, to learn what the
# template shows. Digits pass through a template unharmed.
_PROBE = f"{secrets.randbits(96):032d}"
# The roles of the conversations with which a template is checked at start-up.
_PROBE_CONVERSATIONS = [["user"], ["system", "user"], ["user", "assistant", "user"]]
# Templates look for these tags in the model's earlier replies, so they stay unescaped
# there.
_THINKING_TAGS = {"<think>", "</think>"}
_UNKNOWN_ROLE = "typicarole"
_MAX_REASON_LENGTH = 500


class ChatTemplate:
    """Turns conversations into prompts with a model's Jinja chat template.

    `source` is the template's text, which is empty if the model has none.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        encoder: PromptEncoder,
        override: str | None,
    ) -> None:
        """`override` is the operator's template, which replaces the model's own."""
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._override = override
        self.source = _template_source(tokenizer) if override is None else override

        control_tokens = _control_tokens(tokenizer, self.source)
        self._escaper = ControlTokenEscaper(control_tokens)
        self._assistant_escaper = ControlTokenEscaper(control_tokens - _THINKING_TAGS)
        # No merge crosses an added token, so one can keep two pieces of text apart.
        self._separator = tokenizer.eos_token or min(control_tokens, default="")

        # A client's variable with one of these names would reach transformers as an
        # argument, and not the template as a variable.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_names = {*parameters, "messages", "self", "conversations"}

        if self.source or override is not None:
            self._check_template()

    @cached_property
    def shows_tools(self) -> bool:
        """Says whether the template writes a request's tools into the prompt."""
        parameters = {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "x"}},
        }
        function = {"name": _PROBE, "description": "x", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        messages = [{"role": "user", "content": "x"}]
        return _PROBE in self._render(messages, tools=tools, variables={})

    def encode(
        self,
        messages: list[Message],
        limit: int,
        *,
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
        for_dropout: bool = False,
    ) -> TokenizedPrompt:
        """Renders and tokenizes a conversation.

        A conversation far over `limit` tokens is refused early. `variables` go to the
        template. With `continue_final_message` the last message is left open for the
        model to go on with. Otherwise `add_generation_prompt` says whether a new
        assistant turn is opened. With `for_dropout` the tokens of the messages' own
        text get word ids.
        """
        variables = variables or {}
        self._check_variable_names(variables)
        budget = EscapeBudget(limit)
        messages = [self._prepare_message(message, budget) for message in messages]
        render = partial(
            self._render,
            tools=self._escaper.escape(tools, budget),
            variables=self._escaper.escape(variables, budget),
            continue_final_message=continue_final_message,
            add_generation_prompt=add_generation_prompt and not continue_final_message,
        )
        rendered = render(messages)

        # While the text is tokenized, a separator token stands at each escape marker.
        pieces = rendered.split(ESCAPE_MARKER)
        separator_offsets = self._separator_offsets(pieces)
        separated_text = self._separator.join(pieces)
        separated_limit = limit + len(separator_offsets)
        encoding = self._encoder.encoding(separated_text, separated_limit)

        ids = encoding.ids
        words: list[int | None] = [None] * len(ids)
        if for_dropout:
            spans = self._message_spans(messages, render, rendered)
            for index in _tokens_within(encoding.offsets, spans):
                words[index] = encoding.token_to_word(index)

        if separator_offsets:
            kept = self._indices_without_separators(encoding, separator_offsets)
            ids = [ids[index] for index in kept]
            words = [words[index] for index in kept]
        return TokenizedPrompt(ids, words, text="".join(pieces))

    def _check_template(self) -> None:
        """Stops start-up if the template is empty, is invalid or leaves a message out.

        A template may refuse a conversation, since the client is then told.
        """
        if self._override is None:
            name = "The model's chat template"
            remedy = "start with --chat-template and a file that has a working one"
        else:
            name = "The --chat-template file"
            remedy = "correct it, or leave the option out"
        if not self.source.strip():
            raise TypicaError(f"{name} is empty: {remedy}.")

        for roles in _PROBE_CONVERSATIONS:
            messages = [
                {"role": role, "content": f"{_PROBE}{turn}"}
                for turn, role in enumerate(roles)
            ]
            try:
                rendered = self._apply_template(messages, add_generation_prompt=True)
            except TemplateSyntaxError as error:
                raise TypicaError(
                    f"{name} is not valid Jinja at line {error.lineno} "
                    f"({first_line(error)}): {remedy}."
                ) from None
            except Exception:
                # The template refuses these roles, which it may.
                continue
            for message in messages:
                if message["content"] not in rendered:
                    role = message["role"]
                    raise TypicaError(
                        f"{name} leaves out the text of {role} messages: {remedy}."
                    )

    def _check_variable_names(self, variables: dict[str, Any]) -> None:
        reserved = self._reserved_names.intersection(variables)
        if reserved:
            raise RequestError(
                f"chat_template_kwargs cannot set `{min(reserved)}`.",
                "chat_template_kwargs",
            )

    def _prepare_message(self, message: Message, budget: EscapeBudget) -> Message:
        """Returns an escaped copy of a message, with a role that the template knows."""
        role = message["role"]
        escaper = self._assistant_escaper if role == "assistant" else self._escaper
        escaped = escaper.escape(message, budget)
        if role == "developer" and not self._knows_developer_role:
            escaped["role"] = "system"
        return escaped

    @cached_property
    def _knows_developer_role(self) -> bool:
        """Says whether the template shows a developer's message by a rule of its own.

        Many templates print whatever role they are given. Their models were not trained
        on this one, so we compare it with a role that no template can know.
        """
        as_developer = self._probe_role("developer")
        if as_developer is None:
            return False
        as_unknown = self._probe_role(_UNKNOWN_ROLE)
        if as_unknown is None:
            return True
        # A template may change the case of the role that it prints.
        with_role_swapped = as_unknown.lower().replace(_UNKNOWN_ROLE, "developer")
        return as_developer.lower() != with_role_swapped

    def _probe_role(self, role: str) -> str | None:
        """Renders a conversation that opens with a message of this role.

        Returns None if the template refuses that message or leaves it out.
        """
        messages = [{"role": role, "content": _PROBE}, {"role": "user", "content": "x"}]
        try:
            rendered = self._render(messages, tools=None, variables={})
        except RequestError:
            return None
        return rendered if _PROBE in rendered else None

    def _render(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None,
        variables: dict[str, Any],
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> str:
        """Renders a client's conversation, and reports any failure as the request's."""
        if not self.source:
            raise RequestError(
                "This model has no chat template: use /v1/completions, "
                "or start the server with --chat-template.",
                "messages",
            )
        try:
            return self._apply_template(
                messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:
            # A template is a program, and can raise anything. Its message may quote the
            # conversation, and the client must not learn our markers from that.
            reason = remove_delimiters(str(error)).replace(ESCAPE_MARKER, "")
            reason = reason[:_MAX_REASON_LENGTH]
            raise RequestError(
                f"The chat template refused the conversation: {reason}", "messages"
            ) from None

    def _apply_template(self, messages: list[Message], **options: Any) -> str:
        rendered = self._tokenizer.apply_chat_template(
            messages, chat_template=self._override, tokenize=False, **options
        )
        return str(rendered)

    def _separator_offsets(self, pieces: list[str]) -> set[int]:
        """Returns where each separator starts once the pieces are joined with it."""
        offsets = set()
        offset = 0
        for piece in pieces[:-1]:
            offset += len(piece)
            offsets.add(offset)
            offset += len(self._separator)
        return offsets

    def _indices_without_separators(
        self, encoding: Encoding, separator_offsets: set[int]
    ) -> list[int]:
        """Returns the indices of all tokens but the separators that we put in.

        The template may write the same token, so only its offset tells the two apart.
        """
        separator_id = self._tokenizer.convert_tokens_to_ids(self._separator)
        offsets = encoding.offsets
        kept = []
        for index, token in enumerate(encoding.ids):
            start, _ = offsets[index]
            is_separator = token == separator_id and start in separator_offsets
            if not is_separator:
                kept.append(index)
        return kept

    def _message_spans(
        self,
        messages: list[Message],
        render: Callable[[list[Message]], str],
        rendered: str,
    ) -> list[Span]:
        """Returns where the messages' own text stands in the text that is tokenized."""
        locator = MessageLocator(_THINKING_TAGS)
        delimited_messages = []
        for message in messages:
            content = locator.add_delimiters(message["content"])
            delimited_messages.append(message | {"content": content})
        spans = locator.find_spans(render(delimited_messages), rendered)

        # In the text that is tokenized, a separator has replaced each escape marker.
        markers = re.finditer(ESCAPE_MARKER, rendered)
        marker_offsets = [marker.start() for marker in markers]
        shift_per_marker = len(ESCAPE_MARKER) - len(self._separator)

        def shifted(offset: int) -> int:
            markers_before = bisect_left(marker_offsets, offset)
            return offset - markers_before * shift_per_marker

        return [Span(shifted(span.start), shifted(span.end)) for span in spans]


def _template_source(tokenizer: PreTrainedTokenizerFast) -> str:
    """Returns the text of a model's template, or of all its named templates joined."""
    template = tokenizer.chat_template or ""
    if isinstance(template, dict):
        return "".join(template.values())
    return template


def _control_tokens(tokenizer: PreTrainedTokenizerFast, source: str) -> set[str]:
    """Returns the special tokens, and the other added tokens that a template names.

    Some models mark turns with added tokens that they do not call special. We look for
    those in the template's source, since no probe could reach each of its branches.
    """
    tokens = set()
    for added in tokenizer.added_tokens_decoder.values():
        is_blank = not added.content.strip()
        is_in_template = not is_blank and added.content in source
        if added.special or is_in_template:
            tokens.add(added.content)
    return tokens


def _tokens_within(offsets: list[tuple[int, int]], spans: list[Span]) -> Iterator[int]:
    """Yields the index of each token that ends in a span. Both lists are in order."""
    remaining_spans = iter(spans)
    span = next(remaining_spans, None)
    for index, (_, token_end) in enumerate(offsets):
        while span is not None and token_end > span.end:
            span = next(remaining_spans, None)
        if span is None:
            return
        if token_end > span.start:
            yield index
