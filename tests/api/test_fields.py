"""The one policy for fields."""

import math

import pytest

from typica.api.schemas.base import accepted_names
from typica.api.schemas.chat import ChatBody
from typica.api.schemas.completions import CompletionBody
from typica.api.schemas.unsupported_fields import UNSUPPORTED

PATH = "/v1/completions"


def applied(smol, **fields):
    return smol.ok(PATH, prompt="Hi", max_tokens=0, trace=True, **fields)["sampling"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": math.inf}, "top_p"),
        ({"typical_p_lambda": 0}, "typical_p_lambda"),
        ({"typical_p_delta": -11}, "typical_p_delta"),
        ({"seed": 2**64}, "seed"),
        ({"n": 129}, "n"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": [[1], [-1]]}, "prompt.1.0"),
        ({"prompt": ["a", 1]}, "prompt.1"),
        ({"prompt": None}, "prompt"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"custom_token_bans": [49152]}, "custom_token_bans"),
        ({"dry_multiplier": 1, "dry_base": 0}, "dry_base"),
        ({"prompt": [5], "bpe_dropout": 0.1}, "bpe_dropout"),
        ({"mirostat_mode": 2}, "mirostat_mode"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"max_tokens": -3}, "max_tokens"),
        ({"logit_bias": {"5": True}}, "logit_bias.5"),
        ({"logit_bias": {"5": math.nan}}, "logit_bias.5"),
        ({"logit_bias": [[5]]}, "logit_bias"),
        ({"logit_bias": [[49152, False]]}, "logit_bias"),
    ],
)
def test_a_bad_field_is_named(smol, fields, named):
    error = smol.refusal(PATH, **{"prompt": "Hi"} | fields)
    assert error["param"] == named and named in error["message"]


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        ("typical_sigma", "typical_p_sigma"),
        ("typical_p_lamda", "typical_p_lambda"),
        ("topK", "top_k"),
    ],
)
def test_a_slip_gets_a_suggestion(smol, slip, meant):
    assert (
        f"Did you mean `{meant}`"
        in smol.refusal(PATH, prompt="Hi", **{slip: 1})["message"]
    )


def test_what_changes_nothing_is_accepted(smol):
    harmless = {
        "temperature": None,
        "stop": None,
        "top_k": -1,
        "mirostat_mode": 0,
        "mirostat_tau": 9,
        "tfs": 1,
        "best_of": 1,
    }
    assert applied(
        smol, seed=1, dry_base=0, model="", metadata={"a": 1}, store=True, **harmless
    ) == applied(smol, seed=1)


def test_the_main_name_wins_over_its_alias(smol):
    assert applied(smol, typical=0.5)["typical_p"] == 0.5
    assert applied(smol, typical=0.5, typical_p=0.7)["typical_p"] == 0.7
    assert applied(smol, typical=0.5, typical_p=None)["typical_p"] == 0.5


def test_an_extension_alone_switches_typical_sampling_on(smol):
    assert applied(smol, typical_p_delta=0.2)["typical_p"] == 0.35
    assert (
        applied(smol, typical_p_delta=0.2, typical_p=1)["typical_p"]
        == applied(smol, typical_p_delta=0)["typical_p"]
        == 1
    )


@pytest.mark.parametrize(
    "fields", [{"prompt": "cut \ud83d"}, {"prompt": "Hi", "stop": ["\udc00"]}]
)
def test_a_lone_surrogate_is_named(smol, fields):
    assert "lone surrogate" in smol.refusal(PATH, **fields)["message"]


def test_a_model_that_is_not_served_is_404(smol):
    assert (
        smol.refusal(PATH, 404, prompt="Hi", model="gpt-4")["code"] == "model_not_found"
    )


def test_the_openapi_document_describes_the_fields(smol):
    sigma = smol.http.get("/openapi.json").json()["components"]["schemas"][
        "CompletionBody"
    ]["properties"]["typical_p_sigma"]
    assert (sigma["minimum"], sigma["maximum"], sigma["default"]) == (
        0,
        100,
        0,
    ) and "σ" in sigma["description"]
    assert smol.http.get("/docs").status_code == 200


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("logprobs_mode", "processed_logprobs", "raw_logprobs"),
        ("post_sampling_probs", True, False),
        ("logits_processors", ["a.B"], []),
        ("top_h", 0.4, 1),
        ("return_token_ids", True, False),
        ("enable_thinking", True, False),
        ("thinking", {"type": "enabled"}, {"type": "disabled"}),
        ("thinking_token_budget", 0, -1),
        ("token_healing", True, False),
        ("stop_regex", "a+", ""),
        ("trim_stop", False, True),
        ("transforms", ["middle-out"], []),
    ],
)
def test_another_servers_option_is_refused_unless_it_is_off(smol, name, on, off):
    error = smol.refusal(PATH, prompt="Hi", **{name: on})
    assert (error["param"], error["code"]) == (name, "unsupported_parameter")
    assert applied(smol, seed=1, **{name: off}) == applied(smol, seed=1)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"typ_p": 0.5}, {"typical_p": 0.5}),
        ({"temp": 0.5}, {"temperature": 0.5}),
        ({"penalty_range": 9}, {"repetition_penalty_range": 9}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"repeat_penalty": 1.2, "repeat_last_n": -1}, {"repetition_penalty": 1.2}),
        (
            {"repeat_penalty": 1.2, "repeat_last_n": 0, "rep_pen_range": 0},
            {"repetition_penalty": 1.2},
        ),
        ({"min_new_tokens": 9}, {"min_tokens": 9}),
        ({"logit_bias": []}, {"logit_bias": {}}),
        ({"logit_bias": ""}, {"logit_bias": {}}),
        ({"logit_bias": [[5, 2], [6, False]]}, {"logit_bias": {"5": 2, "6": False}}),
        ({"custom_token_bans": ""}, {"custom_token_bans": []}),
        ({"custom_token_bans": "5, 6"}, {"custom_token_bans": [5, 6]}),
    ],
    ids=str,
)
def test_another_servers_spelling_applies(smol, sent, meant):
    assert applied(smol, **sent).items() >= meant.items()


@pytest.mark.parametrize("body", [CompletionBody, ChatBody])
def test_the_value_that_a_refusal_advises_is_accepted(body):
    required = {"prompt": "a", "messages": [{"role": "user", "content": "a"}]}
    for name in UNSUPPORTED.keys() - accepted_names(body):
        assert body.model_validate(
            required | {name: UNSUPPORTED[name][0]}
        ) == body.model_validate(required)
