"""Estimates the memory that a request takes, in bytes.

The estimates count both processes, and err upwards.
"""

from collections.abc import Sequence
from typing import NamedTuple

from typica.engine.messages import Prompt, Request

PER_REQUEST = 2**15
PER_KEPT_TOKEN = 96  # as a piece of a whole reply's text
PER_QUEUED_TOKEN = 256  # as an event that a stream has yet to send
PER_SCORE = 320
PER_TRACE = 640
_PER_CHOICE = 2**12
_PER_ECHOED_TOKEN = 16
_PER_TOKEN_ID = 4
_PER_JSON_VALUE = 128
_PER_JSON_OBJECT = 768
_USUAL_REPLY_TOKENS = 256


class ReplyCost(NamedTuple):
    """Describes how a reply's memory grows with its length."""

    per_token: int  # for each token of the reply, and each scored token of the prompt
    is_streamed: bool = False
    echoes_prompt: bool = False


class ReplySize(NamedTuple):
    expected: int  # this much is reserved
    asked_for: int  # this much must be able to fit


def of_parsed_body(data: bytes, max_objects: int) -> int:
    """Estimates the size of a JSON body once it has become Python objects."""
    # A single emoji makes every character of a Python string take 4 bytes.
    is_ascii = data.isascii() and b"\\u" not in data
    bytes_per_character = 1 if is_ascii else 4
    # The text is held twice: as it was sent, and as a prompt.
    text_size = 2 * bytes_per_character * len(data)

    values = data.count(b",")
    # Brackets in strings are counted too, so there may seem to be too many.
    brackets = data.count(b"{") + data.count(b"[")
    objects = min(brackets, max_objects)
    return text_size + values * _PER_JSON_VALUE + objects * _PER_JSON_OBJECT


def of_prompts(prompts: Sequence[Prompt]) -> int:
    """Estimates the size of the prompts, on their way to the engine and inside it."""
    # Choices may share one array of tokens, until the engine copies it for each.
    length_by_array = {id(prompt.tokens): len(prompt.tokens) for prompt in prompts}
    tokens_in_transit = 2 * sum(length_by_array.values())
    tokens_in_engine = sum(len(prompt.tokens) for prompt in prompts)
    tokens = tokens_in_transit + tokens_in_engine
    return tokens * _PER_TOKEN_ID + len(prompts) * _PER_CHOICE


def of_reply(request: Request, cost: ReplyCost, context: int) -> ReplySize:
    """Estimates the most that the reply holds at one time."""
    prompt_lengths = [len(prompt.tokens) for prompt in request.prompts]
    choices = len(prompt_lengths)
    per_prompt_token = cost.per_token if request.prompt_scores else 0
    if cost.echoes_prompt:
        per_prompt_token += _PER_ECHOED_TOKEN

    if cost.is_streamed:
        # A prompt goes out in one event, and each token as it comes.
        size = max(prompt_lengths) * per_prompt_token + choices * cost.per_token
        return ReplySize(expected=size, asked_for=size)

    params = request.params
    most_tokens = sum(
        min(request.max_tokens, context - length) for length in prompt_lengths
    )
    if params.ignore_eos or params.ban_eos_token:
        expected_tokens = most_tokens
    else:
        usual_tokens = choices * max(params.min_tokens, _USUAL_REPLY_TOKENS)
        expected_tokens = min(most_tokens, usual_tokens)

    # Most replies with no limit of their own end long before the context does.
    has_own_limit = request.max_tokens < context
    asked_tokens = most_tokens if has_own_limit else expected_tokens

    prompts_size = sum(prompt_lengths) * per_prompt_token
    return ReplySize(
        expected=prompts_size + expected_tokens * cost.per_token,
        asked_for=prompts_size + asked_tokens * cost.per_token,
    )
