"""Traces, analysis and candidates against the oracle, on transformers' logits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.models import SMOL, save_tiny_model
from tests.oracle import deviations, typical_set
from tests.serving import serve, wait_for

TEXT = "The lamp was lit early, for the fog had come in from the"
TYPICAL = {
    "typical_p": 0.4,
    "typical_p_sigma": 0.5,
    "typical_p_lambda": 1.5,
    "typical_p_delta": 0.2,
}


@pytest.fixture(scope="module")
def scored(smol):
    ids = smol.ok("/tokenize", prompt=TEXT)["tokens"]
    model = AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32
    ).requires_grad_(False)
    return ids, model(torch.tensor([ids])).logits[0].numpy()


def test_analysis(smol, scored):
    ids, logits = scored
    analysis = smol.ok("/v1/analyze", text=TEXT)
    expected = np.array(
        [
            [part[token] for part in deviations(row)]
            for row, token in zip(logits, ids[1:], strict=False)
        ]
    )
    assert "".join(token["token"] for token in analysis["tokens"]) == TEXT.removeprefix(
        "The"
    )
    assert [token["deviation"] for token in analysis["tokens"]] == pytest.approx(
        expected[:, 1], abs=1e-3
    )
    summary = analysis["summary"]
    assert summary["perplexity"] == pytest.approx(
        np.exp(-np.log(expected[:, 0]).mean()), rel=1e-3
    )
    assert summary["mean_deviation"] == pytest.approx(expected[:, 1].mean(), abs=1e-3)
    assert sum(summary["histogram"]["counts"]) == len(ids) - 1
    assert "too short" in smol.refusal("/v1/analyze", text="The")["message"]


def test_candidates_show_the_kept_set_and_its_edges(smol, scored):
    logits = scored[1][-1]
    (probabilities, deviation) = deviations(logits)
    members = typical_set(logits, *TYPICAL.values(), range(17))
    reply = smol.ok("/v1/candidates", prompt=TEXT, **TYPICAL)
    assert (reply["kept"], reply["kept_mass"]) == (
        members.sum(),
        pytest.approx(probabilities[members].sum(), abs=1e-3),
    )
    for candidate in reply["candidates"]:
        assert candidate["kept"] == members[candidate["id"]]
        assert candidate["deviation"] == pytest.approx(
            deviation[candidate["id"]], abs=1e-3
        )
    shown = {candidate["id"] for candidate in reply["candidates"]}
    assert {logits.argmax(), np.where(members, logits, np.inf).argmin()} <= shown


@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        ("/v1/completions", {"prompt": TEXT}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": TEXT}]}),
    ],
)
def test_a_trace_is_the_same_streamed_and_changes_nothing(smol, path, prompt):
    fields = {"model": f"{SMOL}:sigma", "seed": 1, "max_tokens": 5, **prompt}
    whole = smol.ok(path, trace=True, **fields)
    events = smol.events(path, trace=True, **fields)
    trace = whole["choices"][0].pop("trace")
    assert [
        entry for event in events for entry in event["choices"][0].get("trace", [])
    ] == trace and len(trace) == 5
    assert (
        events[0]["sampling"] == whole["sampling"]
        and whole["sampling"]["typical_p_sigma"] == 0.5
    )
    assert whole["choices"] == smol.ok(path, **fields)["choices"]


def test_a_greedy_token_had_one_candidate(smol):
    (entry,) = smol.complete(TEXT, temperature=0, max_tokens=1, trace=True)["trace"]
    assert (entry["kept"], entry["kept_mass"]) == (
        1,
        pytest.approx(np.exp(-entry["surprisal"])),
    )


def test_a_long_analysis_never_holds_all_its_logits(tmp_path):
    """They would take 1.6 GB."""
    with serve(
        save_tiny_model(tmp_path, vocab_size=50_000, max_position_embeddings=8192)
    ) as server:
        (engine,) = psutil.Process(server.process.pid).children()
        sizes = [engine.memory_info().rss]
        with ThreadPoolExecutor() as pool:
            analysis = pool.submit(server.ok, "/v1/analyze", text="word " * 1600)
            wait_for(lambda: sizes.append(engine.memory_info().rss) or analysis.done())
        assert (
            len(analysis.result()["tokens"]) == 7999 and max(sizes) - sizes[0] < 2**28
        )
