"""Estimates of the memory that a request takes, in bytes. They count both processes, and err upwards."""

from collections.abc import Sequence
from typing import NamedTuple

from typica.engine.messages import Prompt, Request

PER_REQUEST = 2**15
PER_CHOICE = 2**12
PER_KEPT_TOKEN = 96  # as a piece of a whole reply's text
PER_QUEUED_TOKEN = 256  # as an event that a stream has yet to send
PER_ECHOED_TOKEN = 16
PER_SCORE = 320
PER_TRACE = 640
_PER_JSON_VALUE = 128
_PER_JSON_OBJECT = 768
_USUAL_REPLY_TOKENS = 256


class ReplyCost(NamedTuple):
    per_token: int  # for each token of the reply, and each scored token of the prompt
    is_streamed: bool = False
    echoes: bool = False


class ReplySize(NamedTuple):
    expected: int  # is reserved
    asked_for: int  # must be able to fit


def of_parsed_body(data: bytes, most_objects: int) -> int:
    """Its text is held twice, as it was sent and as a prompt. One emoji makes each character 4 bytes."""
    width = 1 if data.isascii() and b"\\u" not in data else 4
    objects = min(
        data.count(b"{") + data.count(b"["), most_objects
    )  # the count includes those in strings
    return (
        2 * width * len(data)
        + data.count(b",") * _PER_JSON_VALUE
        + objects * _PER_JSON_OBJECT
    )


def of_prompts(prompts: Sequence[Prompt]) -> int:
    """Choices may share one array of tokens on its way to the engine, which copies it for each."""
    arrays = {id(prompt.tokens): prompt.tokens for prompt in prompts}
    tokens = 2 * sum(map(len, arrays.values())) + sum(
        len(prompt.tokens) for prompt in prompts
    )
    return 4 * tokens + len(prompts) * PER_CHOICE


def of_reply(request: Request, cost: ReplyCost, context: int) -> ReplySize:
    lengths = [len(prompt.tokens) for prompt in request.prompts]
    per_prompt_token = cost.per_token if request.prompt_scores else 0
    if cost.echoes:
        per_prompt_token += PER_ECHOED_TOKEN
    if cost.is_streamed:  # a prompt goes out in one event, and the rest as it comes
        size = max(lengths) * per_prompt_token + len(lengths) * cost.per_token
        return ReplySize(size, size)

    params = request.params
    longest = sum(min(request.max_tokens, context - length) for length in lengths)
    runs_to_its_limit = params.ignore_eos or params.ban_eos_token
    usual = len(lengths) * max(params.min_tokens, _USUAL_REPLY_TOKENS)
    expected = longest if runs_to_its_limit else min(longest, usual)
    has_own_limit = (
        request.max_tokens < context
    )  # most replies with none end long before the context
    asked_for = longest if has_own_limit else expected
    prompts = sum(lengths) * per_prompt_token
    return ReplySize(
        prompts + expected * cost.per_token, prompts + asked_for * cost.per_token
    )
