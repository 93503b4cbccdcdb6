"""However the engine batches, replays or overlaps, a request gets what it would get
alone.
"""

import random
import threading

import pytest
import torch

from tests.conftest import make_kernels
from tests.engine.driving import decoder_of, new_engine, request, run
from tests.engine.traffic import (
    END,
    KINDS,
    MODEL,
    PaddingKernels,
    alone,
    count_computed,
    grammar_of,
    mixed_requests,
    outcome,
)
from typica.errors import FailureKind
from typica.grammars import matcher as grammars
from typica.grammars.matcher import GrammarMatcher
from typica.sampling.logprobs import LogprobOptions


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def decoder(request):
    return decoder_of(MODEL, PaddingKernels(torch.device("cpu"), request.param))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(
    ("blocks", "sequences", "tokens"), [(200, 32, 256), (200, 5, 7), (6, 16, 40)]
)
def test_on_the_cpu_results_are_the_same_to_the_bit(
    decoder, overlap, replay, blocks, sequences, tokens
):
    requests = mixed_requests(27, seed=blocks + tokens)
    engine = new_engine(
        decoder,
        blocks=blocks,
        sequences=sequences,
        tokens=tokens,
        replay=replay,
        overlap=overlap,
    )
    replies = run(engine, requests)
    expected = alone(decoder, requests)
    assert {key: outcome(reply) for key, reply in replies.items()} == {
        key: outcome(reply) for key, reply in expected.items()
    }
    assert {reply.finished.reason for reply in replies.values()} == {"stop", "length"}
    assert engine.load.preemptions > 0 or blocks > 6


@pytest.mark.parametrize("seed", range(4))
def test_cancelling_with_a_step_in_flight_harms_no_other_request(decoder, seed):
    requests = mixed_requests(27, seed)
    chance = random.Random(seed)
    doomed = {chance.randrange(80): id for id in chance.sample(range(27), 12)}
    engine = new_engine(decoder, blocks=8, tokens=40, replay=True, overlap=True)
    replies = run(engine, requests, lambda step: engine.cancel(doomed.get(step, -1)))
    assert any(not replies[id, 0].finished for id in doomed.values())
    for (id, sequence), expected in alone(decoder, requests).items():
        reply = replies[id, sequence]
        if id in doomed.values():
            assert reply.tokens == expected.tokens[: len(reply.tokens)]
        else:
            assert outcome(reply) == outcome(expected)


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
def test_the_cuda_kernels_end_to_end(graphs):
    kernels = make_kernels("cuda")
    if not graphs and kernels.device.type == "cpu":
        pytest.skip("with no GPU, graphs on and off differ only in padding")
    requests = mixed_requests(
        len(KINDS), seed=1, longest_reply=40 if kernels.device.type == "cuda" else 6
    )
    engine = new_engine(
        decoder_of(MODEL, kernels), blocks=8, tokens=100, replay=graphs, overlap=True
    )
    replies = run(engine, requests)
    for key, expected in alone(
        decoder_of(MODEL, make_kernels("reference")), requests
    ).items():
        reply = replies[key]
        assert (reply.tokens, reply.finished[:4]) == (
            expected.tokens,
            expected.finished[:4],
        )
        for ours, theirs in zip(
            reply.prompt_scores + reply.scores,
            expected.prompt_scores + expected.scores,
            strict=True,
        ):
            if theirs is not None:
                assert ours.surprise() == pytest.approx(theirs.surprise(), abs=1e-3)
                assert ours.kept == (
                    theirs.kept and pytest.approx(theirs.kept, abs=1e-3)
                )


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("step_tokens", [40, 100, 2048])
@pytest.mark.parametrize("scores", [None, LogprobOptions(2)])
def test_choices_compute_and_hold_their_prompt_once(
    decoder, monkeypatch, overlap, step_tokens, scores
):
    engine = new_engine(decoder, tokens=step_tokens, overlap=overlap)
    loads = []
    computed = count_computed(monkeypatch)
    choices = request(0, range(100), 4, n=8, ignore_eos=True, prompt_scores=scores)
    replies = run(engine, [choices], lambda _: loads.append(engine.load))
    assert [replies[0, choice].finished.cached_tokens for choice in range(8)] == [0] + [
        96
    ] * 7
    assert max(load.blocks_used for load in loads) <= 3 + 8
    assert sum(computed) == 96 + 8 * (4 + 3)
    assert all(
        reply.prompt_scores == replies[0, 0].prompt_scores for reply in replies.values()
    )
    assert len(replies[0, 7].prompt_scores) == (99 if scores else 0)


def test_many_choices_leave_another_callers_prefix_cached(decoder):
    engine = new_engine(decoder, blocks=32)
    chat = request(0, range(200), 1)
    run(engine, [chat])
    run(engine, [request(1, range(50, 200), 2, n=16)])
    assert run(engine, [chat])[0, 0].finished.cached_tokens == 192


def test_callers_with_different_salts_share_nothing(decoder):
    engine = new_engine(decoder)
    cached = [
        run(engine, [request(0, range(70), cache_salt=salt)])[
            0, 0
        ].finished.cached_tokens
        for salt in (b"a", b"b", b"a")
    ]
    assert cached == [0, 0, 64]


def test_a_reply_may_fill_the_whole_cache(decoder):
    replies = run(
        new_engine(decoder, blocks=2, overlap=True),
        [request(i, [i], 999, ignore_eos=True) for i in range(3)],
    )
    assert [
        (len(reply.tokens), reply.finished.reason) for reply in replies.values()
    ] == [(63, "length")] * 3


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "fields", [{}, {"max_tokens": 0, "prompt_scores": LogprobOptions()}, {"n": 3}]
)
def test_a_prompt_may_fill_the_whole_cache(decoder, overlap, fields):
    replies = run(
        new_engine(decoder, blocks=2, overlap=overlap),
        [request(0, range(64), **fields)],
    )
    assert {(reply.text, reply.finished.reason) for reply in replies.values()} == {
        ("", "length")
    }


@pytest.mark.parametrize("overlap", [False, True])
def test_nan_in_one_sequence_fails_it_alone_and_leaves_no_trace_in_the_cache(overlap):
    decoder = decoder_of(MODEL, make_kernels("cpu", torch.bfloat16))
    decoder.embeddings[258] = torch.nan
    engine = new_engine(decoder, blocks=4, overlap=overlap)
    sound = request(1, [5, 6, 7], 60, custom_token_bans=[258])
    replies = run(
        engine,
        [
            request(0, [258] * 60),
            request(2, [258] * 9, prompt_scores=LogprobOptions()),
            sound,
        ],
    )
    assert (
        "not finite" in replies[0, 0].failed.message
        and "not finite" in replies[2, 0].failed.message
    )
    assert (
        replies[1, 0].tokens
        == run(engine, [sound])[1, 0].tokens
        == run(new_engine(decoder), [sound])[1, 0].tokens
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_token_whose_values_are_not_finite_spoils_no_shared_prefix(kernels, dtype):
    if kernels.name == "cpu":
        dtype = torch.bfloat16 if dtype == torch.float16 else dtype
    decoder = decoder_of(MODEL, make_kernels(kernels.name, dtype))
    decoder.embeddings[258] = torch.nan
    engine = new_engine(decoder)
    sound = request(1, [*range(35), 7], 2, custom_token_bans=[258])
    failed = run(engine, [request(0, [*range(35), 258, 1, 2])])[0, 0].failed
    assert failed.kind is FailureKind.MODEL_ERROR
    reply = run(engine, [sound])[1, 0]
    assert reply.finished.cached_tokens == 32
    assert reply.tokens == run(new_engine(decoder), [sound])[1, 0].tokens


def test_one_seed_draws_independently_for_different_prompts(decoder):
    """At this temperature the noise alone decides."""
    requests = [
        request(id, [id, 1], 1, seed=1, temperature=100, ignore_eos=True)
        for id in range(100)
    ]
    assert (
        len({reply.tokens[0] for reply in run(new_engine(decoder), requests).values()})
        > 70
    )


def test_banning_the_end_of_sequence_leaves_the_stop_tokens(decoder):
    fields = {
        "logit_bias": {65: 50, END: 100},
        "ban_eos_token": True,
        "stop_token_ids": frozenset([65]),
    }
    replies = run(
        new_engine(decoder),
        [request(0, [1], **fields), request(1, [1], min_tokens=3, **fields)],
    )
    assert (replies[0, 0].tokens, replies[0, 0].finished.reason) == ([65], "stop")
    assert replies[1, 0].tokens.index(65) == 3


@pytest.mark.parametrize("fields", [{"min_tokens": 20}, {"ban_eos_token": True}])
def test_a_grammar_that_has_ended_ends_the_reply_whatever_bans_the_end(decoder, fields):
    short = (request(0, [1], 30, logit_bias={END: 100}, **fields), grammar_of("ab?"))
    reply = run(new_engine(decoder), [short])[0, 0]
    assert (reply.text, reply.finished.reason) == ("ab", "stop")


def test_choices_share_their_requests_large_sets(decoder):
    stop_ids = frozenset(range(100, 257))
    engine = new_engine(decoder)
    engine.add(
        request(
            0, [1], n=3, stop_token_ids=stop_ids, min_tokens=4, custom_token_bans=[5]
        )
    )
    first, *others = (
        generation.state.allowed() for generation in engine._generations.values()
    )
    assert all(mask is first for mask in others)
    assert all(
        stop_ids.isdisjoint(reply.tokens[:4]) for reply in run(engine, []).values()
    )


@pytest.mark.parametrize("overlap", [False, True])
def test_a_slow_mask_delays_only_its_own_request(decoder, monkeypatch, overlap):
    """Its masks do not come until its neighbour has finished."""
    requests = [
        (request(0, [1], 40, n=2), grammar_of("[a-c]{30}")),
        request(1, [2], 50, ignore_eos=True),
    ]
    expected = alone(decoder, requests)
    compute = GrammarMatcher._compute_mask
    may_go_on = threading.Event()

    def held_up(grammar):
        assert may_go_on.wait(20)
        return compute(grammar)

    monkeypatch.setattr(grammars, "_SLOW_MASK_SECONDS", -1)
    monkeypatch.setattr(GrammarMatcher, "_compute_mask", held_up)
    engine = new_engine(decoder, overlap=overlap)
    replies = run(
        engine,
        requests,
        lambda step: step > 5 and engine.load.running == 2 and may_go_on.set(),
    )
    assert {key: outcome(reply) for key, reply in replies.items()} == {
        key: outcome(reply) for key, reply in expected.items()
    }


@pytest.mark.parametrize("letters", ["ab", "".join(map(chr, range(40, 120)))])
def test_a_reply_that_cannot_avoid_a_banned_phrase_ends_without_it(decoder, letters):
    """It runs out of tokens, or of retries."""
    trapped = request(
        0, [1], 50, banned_strings=[a + b for a in letters for b in letters]
    )
    reply = run(
        new_engine(decoder),
        [(trapped, grammar_of(f"[{letters[0]}-{letters[-1]}]{{9}}"))],
    )[0, 0]
    assert reply.text == "" and reply.finished.reason == "content_filter"


def test_scored_prompts_never_need_more_logits_than_the_buffer_has(decoder):
    scored = {"max_tokens": 1, "prompt_scores": LogprobOptions(1)}
    chance = random.Random(0)
    prompts = [chance.choices(range(256), k=chance.randint(1, 250)) for _ in range(30)]
    requests = [request(id, prompt, **scored) for id, prompt in enumerate(prompts)]
    engine = new_engine(decoder, blocks=200, tokens=2048)
    assert engine.capacity.max_logit_rows == 16 + 256
    expected = alone(decoder, requests)
    for key, reply in run(engine, requests).items():
        assert outcome(reply) == outcome(expected[key])
