"""Plans the reply to a conversation."""

from typing import NamedTuple

from typica.api.planning.conversation import encode_conversation
from typica.api.planning.engine_request import generation_request
from typica.api.planning.prompts import choice_prompts, refusing_past_context
from typica.api.planning.reply_format import reply_format
from typica.api.planning.thinking import shows_thinking, thinking_bans
from typica.api.schemas.chat import ChatBody
from typica.api.service import Service
from typica.engine.messages import Request
from typica.text.parsing import ReplyParser, ReplyPart


class ChatPlan(NamedTuple):
    """Holds the engine's request, and a parser for the text of each choice.

    The parsers give exactly the thinking, content and tool calls that the client is to
    see. So a route has only to put those parts into its own shape.
    """

    request: Request
    parsers: list[ReplyParser]


def plan_chat(body: ChatBody, service: Service, key_digest: bytes) -> ChatPlan:
    params = service.sampling_params(body.model, body)
    service.check_choices(body.n)
    dropout = params.bpe_dropout
    with refusing_past_context(service, "messages"):
        encoded = encode_conversation(body, service, for_dropout=dropout > 0)
        prompts = choice_prompts(service, encoded, body.n, dropout, body.chosen_seed())
    prompt_text = encoded.text or ""

    bans = thinking_bans(body, prompt_text, service)
    if bans:
        all_bans = [*params.custom_token_bans, *bans]
        params = params.model_copy(update={"custom_token_bans": all_bans})

    reply = reply_format(body, prompt_text, service)
    parsers = [_filtered(reply.new_parser(), body) for _ in prompts]
    request = generation_request(
        body,
        service,
        key_digest,
        prompts=prompts,
        params=params,
        max_tokens=body.max_completion_tokens,
        grammar=reply.grammar,
        hidden_ids=reply.hidden_ids,
        thinking=reply.thinking,
    )
    return ChatPlan(request, parsers)


def _filtered(parser: ReplyParser, body: ChatBody) -> ReplyParser:
    if shows_thinking(body) and body.parallel_tool_calls:
        return parser
    return _FilteredParser(parser, body)


class _FilteredParser:
    """Drops the thinking, or each call after the first, where the request says to."""

    def __init__(self, parser: ReplyParser, body: ChatBody) -> None:
        self._parser = parser
        self._shows_thinking = shows_thinking(body)
        self._allows_several_calls = body.parallel_tool_calls
        self._call_count = 0

    def feed(self, text: str) -> list[ReplyPart]:
        return self._filter(self._parser.feed(text))

    def finish(self) -> list[ReplyPart]:
        return self._filter(self._parser.finish())

    def _filter(self, parts: list[ReplyPart]) -> list[ReplyPart]:
        shown = []
        for part in parts:
            if part.kind == "call":
                self._call_count += 1
            if self._is_shown(part):
                shown.append(part)
        return shown

    def _is_shown(self, part: ReplyPart) -> bool:
        if part.kind == "content":
            return True
        if part.kind == "reasoning_content":
            return self._shows_thinking
        return self._allows_several_calls or self._call_count == 1
