"""A step may run several tokens of a sequence, and the reply stays what it was."""

import random

import pytest
import torch

from tests.conftest import make_kernels
from tests.engine.driving import decoder_of, new_engine, request, run
from tests.engine.traffic import (
    MODEL,
    PaddingKernels,
    alone,
    count_computed,
    mixed_requests,
    outcome,
)
from tests.models import random_model, tiny_config
from typica.sampling.logprobs import LogprobOptions


def drafter_from(replies, requests, wrong, longest=6):
    """Guesses from the finished replies, and gets a share of its guesses wrong."""
    chance = random.Random(0)
    prompt_lengths = {one.id: len(one.prompts[0].tokens) for one in requests}

    def draft(sequence):
        generated = len(sequence.tokens) - prompt_lengths[sequence.request]
        known = replies[sequence.request, 0].tokens[generated:]
        guesses = known[: chance.randint(0, longest) if wrong else longest]
        return [
            chance.randrange(256) if chance.random() < wrong else t for t in guesses
        ]

    return draft


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
@pytest.mark.parametrize("wrong", [0.2, 1.0])
@pytest.mark.parametrize(("blocks", "tokens"), [(200, 256), (7, 20)])
def test_any_draft_leaves_every_reply_the_same_to_the_bit(
    family, wrong, blocks, tokens
):
    model = random_model(tiny_config(family))
    decoder = decoder_of(model, PaddingKernels(torch.device("cpu"), torch.bfloat16))
    requests = mixed_requests(18, seed=blocks)
    expected = alone(decoder, requests)
    drafter = drafter_from(expected, [one for one, _ in requests], wrong)
    engine = new_engine(
        decoder, blocks=blocks, tokens=tokens, context=140, replay=True, drafter=drafter
    )
    replies = run(engine, requests)
    assert replies.keys() == expected.keys()
    for key, reply in replies.items():
        assert outcome(reply) == outcome(expected[key])


def test_a_right_draft_gives_several_tokens_a_step(kernels, monkeypatch):
    decoder = decoder_of(MODEL, kernels)
    fields = {"typical_p": 0.5, "repetition_penalty": 1.2, "scores": LogprobOptions()}
    asked = request(0, range(30), 16, ignore_eos=True, **fields)
    expected = run(new_engine(decoder), [asked])
    drafter = drafter_from(expected, [asked], wrong=0, longest=4)
    computed = count_computed(monkeypatch)
    replies = run(new_engine(decoder, drafter=drafter), [asked])
    assert replies[0, 0].tokens == expected[0, 0].tokens
    assert computed == [30, 5, 5, 5]


def test_a_draft_never_preempts():
    decoder = decoder_of(MODEL, make_kernels("cpu"))
    engine = new_engine(decoder, blocks=2, drafter=lambda _: [1] * 40)
    run(engine, [request(id, [id], 30, ignore_eos=True) for id in range(2)])
    assert engine.load.preemptions == 0
