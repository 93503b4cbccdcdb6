"""Replays clients' requests, and checks the parts of each reply that they read."""

import json
from pathlib import Path

import pytest

from tests.models import SMOL
from tests.sampling.rows import sample, state
from tests.serving import wait_for
from typica.api.schemas.chat import ChatBody
from typica.api.schemas.tokenizer import TokenizeBody
from typica.errors import RequestError
from typica.sampling.params import SamplingParams

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


def requests_of(client):
    return json.loads(
        (Path(__file__).parent / "fixtures" / f"{client}.json").read_text()
    )


TAVERN = requests_of("sillytavern")
NODE = requests_of("openai_node")
GUIDELLM = requests_of("guidellm")
LM_EVAL = requests_of("lm_eval")
MIKUPAD = requests_of("mikupad")
OPEN_WEBUI = requests_of("open_webui")


def stream(server, path, request):
    """Seeded, so that the test repeats."""
    request = {"seed": 0} | request
    assert request.pop("stream")
    return server.events(path, **request)


def deltas(events, index=0):
    """Clients read only the first choice of an event."""
    firsts = [event["choices"][0] for event in events if event["choices"]]
    return [choice for choice in firsts if choice["index"] == index]


def text_of(choices):
    return "".join(
        c["delta"].get("content", "") if "delta" in c else c["text"] for c in choices
    )


def assert_each_token_has_alternatives(choices, count):
    *tokens, closing = choices
    assert tokens and closing["finish_reason"]
    for choice in tokens:
        (token,) = choice["logprobs"]["tokens"]
        (alternatives,) = choice["logprobs"]["top_logprobs"]
        assert token in alternatives
        assert len(alternatives) in (count, count + 1)


@pytest.mark.parametrize("preset", TAVERN["presets"])
def test_sillytavern_presets_apply(smol, preset):
    differences = TAVERN["presets"][preset]
    events = stream(smol, COMPLETIONS, TAVERN["text"] | differences | {"trace": True})
    assert text_of(deltas(events)).strip()
    assert events[0]["sampling"].items() >= (differences | {"typical_p": 1}).items()


def test_sillytavern_picks_a_preset_from_the_model_menu(smol):
    request = TAVERN["text"] | TAVERN["probabilities"]
    assert request["model"] in [
        model["id"] for model in smol.http.get("/v1/models").json()["data"]
    ]
    events = stream(smol, COMPLETIONS, request | {"trace": True})
    assert (
        events[0]["sampling"].items()
        >= {"typical_p": 0.35, "typical_p_sigma": 0.5}.items()
    )
    assert_each_token_has_alternatives(deltas(events), 10)


def test_sillytavern_bans_hold_in_every_swipe(smol):
    request = TAVERN["text"] | TAVERN["samplers_and_bans"]
    word = smol.ok("/v1/tokenize", **TAVERN["tokenize"])
    assert (word["count"], word["tokens"]) == (1, request["custom_token_bans"][:1])
    events = stream(smol, COMPLETIONS, request)
    swipes = [text_of(deltas(events, index)) for index in range(request["n"])]
    assert len(set(swipes)) == 2
    for swipe in swipes:
        assert swipe and " the " not in swipe and "lighthouse" not in swipe.lower()


def test_ids_for_bans_are_not_split_by_a_presets_dropout():
    preset = SamplingParams(bpe_dropout=0.5)
    assert TokenizeBody(**TAVERN["tokenize"]).dropout_under(preset) == 0
    assert TokenizeBody(**TAVERN["tokenize"], seed=1).dropout_under(preset) == 0.5


@pytest.mark.parametrize(("path", "mode"), [(COMPLETIONS, "text"), (CHAT, "chat")])
def test_sillytavern_stops_by_hanging_up(smol, path, mode):
    request = TAVERN[mode] | {"max_tokens": 1000, "ban_eos_token": True}
    with smol.http.stream("POST", path, json=request) as response:
        assert next(response.iter_lines()).startswith("data: ")
    logged = f"id={response.headers['x-request-id']} "
    (line,) = wait_for(
        lambda: [line for line in smol.log.splitlines() if logged in line]
    )
    assert line.endswith("cancelled")


def test_sillytavern_chat_shows_probabilities(smol):
    choices = deltas(stream(smol, CHAT, TAVERN["chat"]))
    entries = [
        choice["logprobs"]["content"][0] for choice in choices if choice["logprobs"]
    ]
    assert "".join(entry["token"] for entry in entries) == text_of(choices)
    assert {len(entry["top_logprobs"]) for entry in entries} == {5}


def test_sillytavern_chat_adds_parameters_to_a_preset(smol):
    events = stream(
        smol, CHAT, TAVERN["chat"] | TAVERN["additional_parameters"] | {"trace": True}
    )
    assert (
        events[0]["sampling"].items()
        >= {"typical_p_sigma": 0.5, "typical_p_lambda": 1.5}.items()
    )
    for index in range(2):
        swipe = text_of(deltas(events, index))
        assert swipe and "lighthouse" not in swipe.lower()


def test_node_retrieves_a_model_by_its_escaped_name(smol):
    assert smol.http.get(NODE["model_path"]).json()["id"] == f"{SMOL}:sigma"


def test_node_chat_is_the_same_streamed(smol):
    whole = smol.ok(CHAT, **NODE["chat"])
    events = stream(smol, CHAT, NODE["chat_stream"])
    (choice,) = whole["choices"]
    choices = deltas(events)
    assert text_of(choices) == choice["message"]["content"] != ""
    # Its stream helper throws without a role or a finish reason.
    assert choices[0]["delta"]["role"] == "assistant"
    assert choices[-1]["finish_reason"] == choice["finish_reason"]
    assert events[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_node_completion_is_the_same_streamed(smol):
    streamed = text_of(deltas(stream(smol, COMPLETIONS, NODE["completion_stream"])))
    assert streamed == smol.complete(**NODE["completion"])["text"] != ""


def test_guidellm_gets_the_length_that_it_asks_for(smol):
    assert smol.http.get("/health").status_code == 200
    events = stream(smol, CHAT, GUIDELLM["chat"])
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(counts)
    assert (events[-1]["choices"], counts[-1]) == (
        [],
        GUIDELLM["chat"]["max_completion_tokens"],
    )


def test_lm_eval_finds_the_tokenizer(smol):
    assert smol.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    tokens = smol.ok("/tokenize", **LM_EVAL["tokenize"])["tokens"]
    assert (
        smol.ok("/detokenize", tokens=tokens)["prompt"] == LM_EVAL["tokenize"]["prompt"]
    )


def test_lm_eval_scores_match_its_hf_backend(smol):
    choices = smol.ok(COMPLETIONS, **LM_EVAL["score"])["choices"]
    for choice, expected in zip(choices, LM_EVAL["hf_scores"], strict=True):
        answer = slice(expected["context_tokens"], -1)
        scores = choice["logprobs"]["token_logprobs"][answer]
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][answer]]
        assert sum(scores) == pytest.approx(expected["log_likelihood"], abs=1e-3)
        assert (scores == best) == expected["is_greedy"]


def test_lm_eval_texts_match_its_hf_backend(smol):
    choices = smol.ok(COMPLETIONS, **LM_EVAL["generate"])["choices"]
    assert [choice["text"] for choice in choices] == LM_EVAL["hf_texts"]


@pytest.mark.parametrize("settings", MIKUPAD["differences"])
def test_mikupad_shows_probabilities(smol, settings):
    events = stream(
        smol, COMPLETIONS, MIKUPAD["completion"] | MIKUPAD["differences"][settings]
    )
    assert_each_token_has_alternatives(deltas(events), 10)


def test_mikupad_counts_and_splits_text(smol):
    assert smol.ok("/v1/token/encode", prompt="The lamp")["length"] == 2
    tokens = smol.ok("/v1/token/encode", text="The lamp")["tokens"]
    assert [
        smol.ok("/v1/token/decode", tokens=[token])["text"] for token in tokens
    ] == ["The", " lamp"]


def test_open_webui_parameters_apply(smol):
    events = stream(smol, CHAT, OPEN_WEBUI["chat"] | {"trace": True})
    assert text_of(deltas(events)).strip()
    expected = {
        "repetition_penalty": 1.1,
        "repetition_penalty_range": 64,
        "typical_p_sigma": 0.5,
    }
    assert events[0]["sampling"].items() >= expected.items()


@pytest.mark.parametrize(
    ("option", "idle_with"),
    [
        ({"do_sample": False}, {"temperature": 0}),
        ({"num_predict": 5}, {"max_tokens": 5}),
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"rep_pen_slope": 0.7}, {"rep_pen_range": 0}),
        ({"think": False}, {"think": True}),
        ({"format": "json"}, {"format": ""}),
    ],
    ids=str,
)
def test_another_servers_option_is_refused_only_where_it_would_matter(
    option, idle_with
):
    request = NODE["chat"] | {"rep_pen_range": 64} | option
    ChatBody.model_validate(request | idle_with)
    with pytest.raises(RequestError, match=f"`{next(iter(option))}` is not supported"):
        ChatBody.model_validate(request)


def test_the_repetition_penalty_looks_back_over_its_range(kernels):
    states = [
        state(
            prompt=[0, 1],
            reply=[2, 2],
            repetition_penalty=2,
            repetition_penalty_range=last,
        )
        for last in (2, 3, 100, 0, -1)
    ]
    logits, _ = sample(kernels, [[4, -4, 4, 4]] * len(states), states)
    assert logits.tolist() == [[4, -4, 2, 4], [4, -8, 2, 4], *[[2, -8, 2, 4]] * 3]
