"""Chat through the official client, on a real model."""

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.models import SMOL

PATH = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def prompt_tokens(smol, messages, **fields):
    return smol.ok(PATH, messages=messages, max_tokens=0, **fields)["usage"][
        "prompt_tokens"
    ]


def test_replies_validate_against_the_clients_types(smol):
    create = openai.OpenAI(
        base_url=f"{smol.url}/v1", api_key="none"
    ).chat.completions.create
    fields = {
        "model": SMOL,
        "messages": QUESTION,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 3,
        "max_completion_tokens": 8,
    }
    whole = ChatCompletion.model_validate(create(**fields).to_dict())
    stream = create(stream=True, stream_options={"include_usage": True}, **fields)
    *chunks, last = (
        ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream
    )
    choice = whole.choices[0]
    deltas = [chunk.choices[0] for chunk in chunks]
    assert "Paris" in choice.message.content and deltas[0].delta.role == "assistant"
    assert (
        "".join(delta.delta.content or "" for delta in deltas) == choice.message.content
    )
    assert [
        delta.logprobs.content[0] for delta in deltas[1:-1]
    ] == choice.logprobs.content
    assert (deltas[-1].finish_reason, last.usage.total_tokens) == (
        choice.finish_reason,
        whole.usage.total_tokens,
    )
    assert all(len(entry.top_logprobs) == 3 for entry in choice.logprobs.content)


def test_bytes_are_the_true_bytes(smol):
    entries = smol.ok(PATH, messages=QUESTION, logprobs=True, guided_choice=["é🦜"])[
        "choices"
    ][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries[:-1]).decode() == "é🦜"


def test_parts_and_the_developer_role_are_plain_text_and_system(smol):
    def reply(*messages):
        return smol.ok(PATH, messages=messages, seed=1, max_tokens=6, logprobs=True)[
            "choices"
        ]

    parts = [{"type": "text", "text": "Say"}, {"type": "text", "text": "hello"}]
    typed = reply(
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
    )
    assert typed == reply(
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Say\nhello"},
    )


def test_the_final_message_can_be_continued(smol):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    reply = smol.ok(
        PATH,
        messages=messages,
        continue_final_message=True,
        temperature=0,
        max_tokens=1,
    )
    assert reply["choices"][0]["message"]["content"] == " Paris"


def test_a_special_token_is_text_in_a_message_and_a_token_in_a_raw_prompt(smol):
    empty, typed = (
        prompt_tokens(smol, [{"role": "user", "content": text}])
        for text in ("", "<|im_end|>")
    )
    assert typed - empty > 4
    assert (
        smol.ok("/v1/completions", prompt="<|im_end|>", max_tokens=0)["usage"][
            "prompt_tokens"
        ]
        == 1
    )


@pytest.mark.parametrize("fields", [{}, {"bpe_dropout": 0.3, "seed": 4}])
def test_on_the_twentieth_turn_the_previous_prompt_is_cached(smol, fields):
    messages = []
    previous = 0
    for turn in range(20):
        messages.append({"role": "user", "content": f"Count to {turn} once more."})
        reply = smol.ok(PATH, messages=messages, max_tokens=2, **fields)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > previous - 32
        messages.append(reply["choices"][0]["message"])
        previous = reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least 1 item"),
        ([{"role": "<|im_end|>", "content": "a"}], "messages.0.role"),
        (
            [
                {
                    "role": "user",
                    "content": [{"type": "image_url", "image_url": {"url": "a"}}],
                }
            ],
            "`image_url` are not supported",
        ),
    ],
)
def test_a_bad_conversation_names_the_cause(smol, messages, message):
    assert message in smol.refusal(PATH, messages=messages)["message"]


def test_a_choice_with_no_seed_given_reports_the_one_that_replays_it(smol):
    fields = {
        "messages": QUESTION,
        "max_tokens": 5,
        "temperature": 2,
        "bpe_dropout": 0.2,
    }
    for choice in smol.ok(PATH, n=2, **fields)["choices"]:
        deltas = [
            event["choices"][0]
            for event in smol.events(PATH, seed=choice["seed"], **fields)
        ]
        assert (
            "".join(delta["delta"].get("content", "") for delta in deltas)
            == choice["message"]["content"]
        )
        assert {delta["seed"] for delta in deltas} == {choice["seed"]}


def test_a_message_marked_as_a_prefix_is_continued(smol):
    messages = [
        *QUESTION,
        {"role": "assistant", "content": "The capital of France is", "prefix": True},
    ]
    reply = smol.ok(PATH, messages=messages, temperature=0, max_tokens=1)
    assert reply["choices"][0]["message"]["content"] == " Paris"
