"""POST /v1/chat/completions."""

import secrets
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from typica.api.body import JsonRoute
from typica.api.chat_format import reply_format, template_tools
from typica.api.chat_schemas import ChatBody
from typica.api.replies import Delta, Plan, Writer, make_plan, reply
from typica.api.schemas import reply_limit
from typica.api.service import Service, service_of
from typica.api.thinking_switch import shows_thinking, template_variables, thinking_bans
from typica.engine.messages import Finished, Token
from typica.sampling.logprobs import Score
from typica.text.parsing import Part, ReplyParser
from typica.text.vocabulary import Vocabulary

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/chat/completions", summary="Reply to a conversation")
async def chat(body: ChatBody, http: Request) -> Response:
    plan = await make_plan(http, body, partial(_plan, body, service_of(http)))
    return await reply(http, body, plan)


def _plan(body: ChatBody, service: Service) -> Plan:
    params, context = service.sampling(body.model, body), service.limits.context
    service.check_choices(body.n)
    with service.within_context("messages"):
        encoded = service.chat.encode(
            [
                message.for_template(shows_calls="tool_calls" in service.chat.source)
                for message in body.messages
            ],
            context,
            tools=template_tools(body),
            variables=template_variables(body),
            continues=body.continue_final_message,
            prompts_reply=body.add_generation_prompt,
            for_dropout=params.bpe_dropout > 0,
        )
        prompts = service.choices_of(
            encoded, body.n, params.bpe_dropout, body.chosen_seed()
        )
    if bans := thinking_bans(body, encoded.text or "", service):
        params = params.model_copy(
            update={"custom_token_bans": [*params.custom_token_bans, *bans]}
        )
    form = reply_format(body, encoded.text or "", service)
    wants_logprobs = body.logprobs or body.top_logprobs > 0
    return Plan(
        params=params,
        prompts=prompts,
        writers=[
            _ChatWriter(
                service.vocabulary,
                form.new_parser(),
                wants_logprobs,
                body.parallel_tool_calls,
                shows_thinking(body),
            )
            for _ in prompts
        ],
        max_tokens=reply_limit(body.max_completion_tokens, context),
        alternatives=body.top_logprobs if wants_logprobs else None,
        grammar=form.grammar,
        hidden_ids=form.hidden_ids,
        thinking=form.thinking,
        id_prefix="chatcmpl",
        whole_object="chat.completion",
        chunk_object="chat.completion.chunk",
    )


class _ChatWriter(Writer):
    bytes_per_logprob = 448

    def __init__(
        self,
        vocabulary: Vocabulary,
        parser: ReplyParser,
        logprobs: bool,
        several_calls: bool,
        shows_thinking: bool,
    ) -> None:
        self._vocabulary, self._parser, self._logprobs = vocabulary, parser, logprobs
        self._several_calls = several_calls
        self._shows_thinking = shows_thinking
        self._calls = 0

    def opening(self, prompt_scores: list[Score]) -> Delta:
        return {"delta": {"role": "assistant", "content": ""}}

    def token(self, event: Token) -> Delta:
        delta = {"delta": self._message(self._parser.feed(event.text))}
        if self._logprobs and event.score:
            top = [
                self._entry(*alternative) for alternative in event.score.alternatives
            ]
            entry = self._entry(event.id, event.score.logprob) | {"top_logprobs": top}
            delta["logprobs"] = {"content": [entry], "refusal": None}
        return delta

    def closing(self, event: Finished) -> Delta:
        message = self._message(self._parser.finish())
        return {
            "delta": message,
            "finish_reason": "tool_calls"
            if self._calls and event.reason == "stop"
            else event.reason,
        }

    def whole(self, deltas: Delta) -> Delta:
        message = deltas.pop("delta")
        calls: list[dict[str, Any]] = []
        for piece in message.pop("tool_calls", ()):
            if piece.pop("index") == len(calls):
                calls.append(piece)
            else:
                calls[-1]["function"]["arguments"] += piece["function"]["arguments"]
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return deltas | {"message": message | {"refusal": None}}

    def _message(self, parts: list[Part]) -> dict[str, Any]:
        message: dict[str, Any] = {}
        for kind, text in parts:
            if kind == "reasoning_content" and not self._shows_thinking:
                continue
            self._calls += kind == "call"
            if kind in ("content", "reasoning_content"):
                message[kind] = message.get(kind, "") + text
            elif self._several_calls or self._calls == 1:
                calls = message.setdefault("tool_calls", [])
                if kind == "call":
                    head = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                    calls.append(
                        {
                            "index": self._calls - 1,
                            **head,
                            "function": {"name": text, "arguments": ""},
                        }
                    )
                elif calls:
                    calls[-1]["function"]["arguments"] += text
                else:
                    calls.append(
                        {"index": self._calls - 1, "function": {"arguments": text}}
                    )
        return message

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._vocabulary.text_of(token),
            "logprob": logprob,
            "bytes": list(self._vocabulary.bytes_of(token)),
        }
