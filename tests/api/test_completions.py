"""/v1/completions on a real model, with the faults that other servers have shipped."""

import itertools
import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest

from tests.models import SMOL
from tests.serving import serve, wait_for

PATH = "/v1/completions"
STORY = "The ferry left at dawn, and"
END = 2


def forcing(text):
    return {"guided_choice": [text], "max_tokens": 100, "seed": 0}


def streamed_text(events, index=0):
    return "".join(
        choice["text"]
        for event in events
        for choice in event["choices"]
        if choice["index"] == index
    )


def test_the_openai_client_streams_with_the_extensions(smol):
    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none")
    fields = {
        "model": SMOL,
        "prompt": STORY,
        "seed": 1,
        "logprobs": 1,
        "extra_body": {"typical_p": 0.4, "typical_p_sigma": 1},
    }
    chunks = list(client.completions.create(stream=True, **fields))
    whole = client.completions.create(**fields)
    assert len(chunks) == 17
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    openai.types.Completion.model_validate(whole.to_dict())
    assert SMOL in [model.id for model in client.models.list()]


def test_every_form_of_prompt(smol):
    ids = smol.ok("/tokenize", prompt=STORY)["tokens"]
    text = smol.complete(STORY, seed=5, max_tokens=4)["text"]
    assert smol.complete(ids, seed=5, max_tokens=4)["text"] == text
    for prompts in (["Hi", STORY], [[9, 9], ids]):
        choices = smol.ok(PATH, prompt=prompts, seed=5, max_tokens=4, n=2)["choices"]
        assert [choice["index"] for choice in choices] == [0, 1, 2, 3] and choices[2][
            "text"
        ] == text


def test_with_no_seed_equal_prompts_in_a_list_get_different_replies(smol):
    assert (
        len(
            {
                choice["text"]
                for choice in smol.ok(PATH, prompt=[STORY] * 3, ignore_eos=True)[
                    "choices"
                ]
            }
        )
        == 3
    )


def test_characters_split_over_tokens_arrive_whole(smol):
    text = " 你好，世界 🦜🧭 é"
    events = smol.events(PATH, prompt=STORY, logprobs=0, **forcing(text))
    assert (
        streamed_text(events) == smol.complete(STORY, **forcing(text))["text"] == text
    )
    assert any(
        token.startswith("bytes:")
        for event in events[:-1]
        for token in event["choices"][0]["logprobs"]["tokens"]
    )
    assert smol.complete(STORY, **forcing("🦜") | {"max_tokens": 1})["text"] == ""


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("two three", " one "),
        ("wo thr", " one t"),
        (["absent", "e t"], " on"),
        ("two threat", " one two three four"),
        ("four five", " one two three four"),
    ],
)
def test_stop_strings(smol, stop, expected):
    fields = {"stop": stop, **forcing(" one two three four")}
    assert (
        streamed_text(smol.events(PATH, prompt=STORY, **fields))
        == smol.complete(STORY, **fields)["text"]
        == expected
    )


def test_the_flags(smol):
    assert (
        smol.complete(
            STORY,
            stop="wo",
            include_stop_str_in_output=True,
            **forcing(" one two three"),
        )["text"]
        == " one two"
    )
    ending = {"logit_bias": {END: 100}, "max_tokens": 3}

    def outcome(**fields):
        reply = smol.ok(PATH, prompt=STORY, **ending, **fields)
        return (
            reply["choices"][0]["text"],
            reply["choices"][0]["finish_reason"],
            reply["usage"]["completion_tokens"],
        )

    assert outcome() == ("", "stop", 1)
    assert outcome(ignore_eos=True) == ("", "length", 3)
    assert outcome(ignore_eos=True, skip_special_tokens=False) == (
        "<|im_end|>" * 3,
        "length",
        3,
    )
    assert outcome(min_tokens=2)[1:] == ("stop", 3)
    assert outcome(ban_eos_token=True)[1:] == ("length", 3)


def test_a_seeded_request_is_unchanged_by_its_neighbours(smol):
    def seeded():
        return [
            choice["text"]
            for choice in smol.ok(PATH, prompt=STORY, seed=11, n=3, max_tokens=12)[
                "choices"
            ]
        ]

    unusual = [
        {},
        {"temperature": 5, "top_k": 2},
        {
            "typical_p": 0,
            "typical_p_delta": 9,
            "xtc_probability": 1,
            "repetition_penalty": 3,
        },
    ]
    alone = seeded()
    with ThreadPoolExecutor() as pool:
        crowd = [
            pool.submit(
                smol.complete, "A crowd", max_tokens=30, ignore_eos=True, **fields
            )
            for fields in unusual
        ]
        wait_for(
            lambda: (
                smol.metric("typica_requests_running")
                or all(reply.done() for reply in crowd)
            )
        )
        assert seeded() == alone and len(set(alone)) == 3
    assert all(reply.result()["finish_reason"] == "length" for reply in crowd)
    assert len({smol.complete(STORY, seed=-1)["text"] for _ in range(2)}) == 2


def test_logprobs_are_the_raw_distributions_whatever_the_filters(smol):
    filtered, greedy = (
        smol.complete(STORY, logprobs=10, max_tokens=3, seed=0, **fields)
        for fields in ({"top_k": 1}, {"temperature": 0})
    )
    assert filtered == greedy
    logprobs = filtered["logprobs"]
    for token, logprob, top, offset in zip(*logprobs.values(), strict=True):
        assert (
            len(top) == 10
            and top[token] == logprob == max(top.values())
            and min(top.values()) > -30
        )
        assert filtered["text"][offset:].startswith(token)


def test_candidates_that_are_parts_of_characters_stay_apart(smol):
    top = smol.complete(
        [*smol.ok("/tokenize", prompt="😀😃😄")["tokens"][:-1]],
        logprobs=20,
        max_tokens=1,
        temperature=0,
    )["logprobs"]["top_logprobs"][0]
    assert len(top) == 20 and sum(token.startswith("bytes:\\x") for token in top) > 5


def test_a_prompt_is_scored_alike_when_its_prefix_is_cached(smol):
    prompt = "Echoes return to the valley. " * 12
    first, second = (
        smol.ok(PATH, prompt=prompt, echo=True, logprobs=1, max_tokens=0, seed=0)
        for _ in range(2)
    )
    choice = first["choices"][0]
    assert choice == second["choices"][0] and (
        choice["text"],
        choice["finish_reason"],
    ) == (prompt, "length")
    assert [score is None for score in choice["logprobs"]["token_logprobs"]] == [
        True
    ] + [False] * (first["usage"]["prompt_tokens"] - 1)
    assert (
        smol.ok(PATH, prompt=prompt, max_tokens=1)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]
        == 64
    )


def test_scoring_has_an_entry_for_the_end_of_sequence_too(smol):
    choice = smol.complete(
        [5, 600, 7000],
        echo=True,
        logprobs=1,
        max_tokens=1,
        temperature=0,
        logit_bias={END: 100},
    )
    assert (
        len(choice["logprobs"]["tokens"]) == 4
        and choice["logprobs"]["tokens"][-1] == "<|im_end|>"
    )


def test_an_empty_prompt_starts_from_bos(smol):
    assert smol.complete("", temperature=0, seed=0) == smol.complete(
        [1], temperature=0, seed=0
    )


def test_a_tiny_temperature_is_near_greedy(smol):
    assert smol.complete(STORY, temperature=1e-6, top_p=0.9, seed=0) == smol.complete(
        STORY, temperature=0, seed=0
    )


def test_everything_banned_fails_that_request_alone(smol):
    everything = {"prompt": STORY, "custom_token_bans": list(range(49152))}
    assert "No token could be drawn" in smol.refusal(PATH, **everything)["message"]
    stream = smol.post(PATH, stream=True, **everything).text
    assert (
        "error" in json.loads(stream.removeprefix("data: ")) and "[DONE]" not in stream
    )
    assert smol.complete(STORY, max_tokens=1)["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_generation_and_frees_the_cache(smol, stream):
    body = json.dumps(
        {
            "prompt": STORY,
            "max_tokens": 8000,
            "ignore_eos": True,
            "n": 2,
            "stream": stream,
        }
    )
    cancelled = smol.metric('typica_finishes_total{reason="cancelled"}')
    with socket.create_connection(("127.0.0.1", urlsplit(smol.url).port)) as client:
        client.sendall(
            f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: smol.metric("typica_kv_blocks_used"))
    wait_for(
        lambda: (
            not smol.metric("typica_kv_blocks_used")
            and not smol.metric("typica_requests_running")
        ),
        10,
    )
    assert smol.metric('typica_finishes_total{reason="cancelled"}') == cancelled + 2


def test_streamed_usage_equals_whole_usage(smol):
    fields = {"prompt": [STORY, "Hi"], "n": 3, "seed": 2, "stop": [",", " the"]}
    whole = smol.ok(PATH, **fields)
    *events, last = smol.events(
        PATH,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        **fields,
    )
    assert (last["choices"], last["usage"]) == ([], whole["usage"]) and whole["usage"][
        "prompt_tokens"
    ] == 8
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert (
        counts == sorted(counts) and counts[-1] == whole["usage"]["completion_tokens"]
    )
    assert [streamed_text(events, index) for index in range(6)] == [
        choice["text"] for choice in whole["choices"]
    ]


def test_a_banned_phrase_never_arrives_in_any_case(smol):
    prompt = "Paris, Paris, PARIS, paris, Paris, Paris, Paris,"
    fields = {"temperature": 0, "max_tokens": 24}
    assert "Paris" in smol.complete(prompt, **fields)["text"]
    events = smol.events(
        PATH,
        prompt=prompt,
        banned_strings=["pARis, "],
        stream_options={"include_usage": True},
        **fields,
    )
    assert "paris, " not in streamed_text(events).lower()
    assert events[-1]["usage"]["completion_tokens"] == len(events) - 2 == 24


def test_the_end_of_the_context(tiny_folder):
    with serve(
        tiny_folder, "--max-model-len", 40, "--served-model-name", "tiny"
    ) as server:
        for length, generated in [(35, 5), (40, 0)]:
            reply = server.ok(
                PATH, model="tiny", prompt="x" * length, max_tokens=99, ignore_eos=True
            )
            assert (
                reply["choices"][0]["finish_reason"],
                reply["usage"]["completion_tokens"],
            ) == (
                "length",
                generated,
            )
        for name, value in itertools.product(
            ["max_tokens", "n_predict", "num_predict"], [-1, -2]
        ):
            reply = server.ok(PATH, prompt="x", ignore_eos=True, **{name: value})
            assert reply["usage"]["completion_tokens"] == 39
        error = server.refusal(PATH, prompt="x" * 41)
        assert (
            error["code"] == "context_length_exceeded"
            and "context size to 40" in error["message"]
        )
        assert "no BOS" in server.refusal(PATH, prompt="")["message"]
        assert (
            "no chat template"
            in server.refusal("/v1/chat/completions", messages=[{"role": "user"}])[
                "message"
            ]
        )

        text = (
            "Longer than the context, "
            "so it is scored in windows that overlap by a quarter."
        )
        analysed = [
            token["surprisal"]
            for token in server.ok("/v1/analyze", text=text)["tokens"]
        ]
        windows = (
            server.complete(
                text[start : start + 40], echo=True, logprobs=0, max_tokens=0
            )
            for start in (0, 30, 60)
        )
        scored = [
            window["logprobs"]["token_logprobs"][10 if i else 1 :]
            for i, window in enumerate(windows)
        ]
        assert analysed == [-logprob for window in scored for logprob in window]


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_each_choice_reports_the_seed_that_replays_it(smol, dropout):
    prompts = [STORY, "Unquestionably"]
    fields = {"max_tokens": 5, "bpe_dropout": dropout}
    choices = smol.ok(PATH, prompt=prompts, n=3, seed=1, **fields)["choices"]
    seeds = [choice["seed"] for choice in choices]
    assert seeds[0] == seeds[3] == 1 and len(set(seeds)) == 3
    assert all(2**20 < seed < 2**53 for seed in seeds[1:3])
    for choice in choices:
        replay = smol.complete(
            prompts[choice["index"] // 3], seed=choice["seed"], **fields
        )
        assert (replay["text"], replay["seed"]) == (choice["text"], choice["seed"])
    for event in smol.events(PATH, prompt=prompts, n=3, seed=1, **fields):
        [delta] = event["choices"]
        assert delta["seed"] == seeds[delta["index"]]


@pytest.mark.parametrize("echo", [False, True])
def test_a_reply_completes_the_character_in_which_its_prompt_ends(smol, echo):
    *prompt, last = smol.ok("/tokenize", prompt="A parrot: 🦜")["tokens"]
    choice = smol.complete(
        prompt, echo=echo, logprobs=0, max_tokens=1, logit_bias={last: 100}
    )
    assert choice["text"] == ("A parrot: 🦜" if echo else "🦜")
    assert choice["text"][choice["logprobs"]["text_offset"][-1] :] == "🦜"


def test_an_echo_holds_no_part_of_a_character(smol):
    prompt = smol.ok("/tokenize", prompt="A parrot: 🦜")["tokens"][:-1]
    assert smol.complete(prompt, echo=True, max_tokens=0)["text"] == "A parrot: "


@pytest.mark.parametrize(
    "form",
    [
        lambda token: {token: False},
        lambda token: {token: -1000},
        lambda token: {token: -1e300},
        lambda token: {token: -math.inf},
        lambda token: [[token, False]],
        lambda token: [[token, -200], [token, 100]],
        lambda token: [[token, False], [token, 100]],
    ],
)
def test_every_form_of_logit_bias_applies(smol, form):
    fields = {"max_tokens": 1, "temperature": 0}
    likeliest = smol.complete(STORY, **fields)["text"]
    [token] = smol.ok("/tokenize", prompt=likeliest)["tokens"]
    banned = smol.complete(STORY, custom_token_bans=[token], **fields)["text"]
    assert (
        smol.complete(STORY, logit_bias=form(token), **fields)["text"]
        == banned
        != likeliest
    )


def test_a_bias_of_false_is_a_ban_and_a_number_is_not(smol):
    others = [token for token in range(49152) if token != 260]
    fields = {"prompt": STORY, "max_tokens": 1, "custom_token_bans": others}
    assert smol.complete(logit_bias={260: -1000}, **fields)["text"] == " the"
    assert (
        "No token could be drawn"
        in smol.refusal(PATH, logit_bias={260: False}, **fields)["message"]
    )


def test_a_salt_keeps_cached_prefixes_apart(smol):
    def is_cached(**salt):
        usage = smol.ok(PATH, prompt="Salt keeps fish. " * 10, max_tokens=1, **salt)[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [is_cached(cache_salt=salt) for salt in "aab"] == [False, True, False]
    assert not is_cached()
