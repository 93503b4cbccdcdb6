"""Real checkpoints against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.bpe_dropout.dropout_fixtures import ENGLISH
from tests.conftest import make_kernels
from tests.engine.driving import load, logits_of, new_engine, request, run
from tests.models import GPT2, SMOL
from tests.oracle import deviations, typical_set
from typica.kernels.cpu.backend import CpuKernels
from typica.sampling.logprobs import LogprobOptions


class Real:
    def __init__(self, name):
        self.name = name
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = self.load(torch.float32)
        self.decoder = load(name, make_kernels("cpu"))
        self.ids = self.tokenizer.encode(ENGLISH)[:200]

    def load(self, dtype):
        return AutoModelForCausalLM.from_pretrained(
            self.name, dtype=dtype
        ).requires_grad_(False)

    def logits(self, ids):
        return self.model(torch.tensor([ids])).logits[0]

    def our_logits(self, kernels):
        return logits_of(load(self.name, kernels), self.ids)


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def real(request):
    return Real(request.param)


def test_greedy_text_and_logprobs_match_transformers(real):
    prompt = real.ids[:70]
    whole = real.model.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=16
    )[0].tolist()
    expected = real.logits(whole[:-1]).log_softmax(-1)
    asked = request(
        0,
        prompt,
        16,
        temperature=0,
        scores=LogprobOptions(5),
        prompt_scores=LogprobOptions(5),
    )
    reply = run(new_engine(real.decoder, real.tokenizer, tokens=48), [asked])[0, 0]
    assert reply.text == real.tokenizer.decode(
        whole[70:], clean_up_tokenization_spaces=False
    )
    for score, logprobs, token in zip(
        reply.prompt_scores + reply.scores, expected, whole[1:], strict=True
    ):
        assert score.logprob == pytest.approx(logprobs[token].item(), abs=5e-4)
        assert [value for _, value in score.alternatives] == pytest.approx(
            logprobs.topk(5).values.tolist(), abs=5e-4
        )
        assert score.alternatives[0][0] == logprobs.argmax()


def test_a_seeded_reply_is_the_same_alone_batched_chunked_preempted_and_cached(real):
    def seeded():
        return request(
            0,
            real.ids[:90],
            16,
            seed=7,
            typical_p=0.6,
            typical_p_sigma=0.5,
            ignore_eos=True,
            scores=LogprobOptions(),
        )

    others = [
        request(i, real.ids[i : 30 + i], 16, seed=i, top_k=9, ignore_eos=True)
        for i in (1, 2)
    ]
    engine, cramped = (
        new_engine(real.decoder, real.tokenizer, blocks=blocks, tokens=40)
        for blocks in (64, 5)
    )
    alone = run(new_engine(real.decoder, real.tokenizer), [seeded()])[0, 0]
    batched = run(engine, [*others, seeded()])[0, 0]
    cached = run(engine, [seeded()])[0, 0]
    preempted = run(cramped, [*others, seeded()])[0, 0]
    assert cached.finished.cached_tokens == 64 and cramped.load.preemptions > 0
    for reply in (batched, cached, preempted):
        assert (reply.text, reply.scores) == (alone.text, alone.scores)


def test_traces_match_the_oracle(real):
    fields = {
        "typical_p": 0.5,
        "typical_p_sigma": 0.5,
        "typical_p_lambda": 1.5,
        "typical_p_delta": 0.2,
    }
    engine = new_engine(real.decoder, real.tokenizer)
    reply = run(
        engine,
        [request(0, real.ids[:30], 12, scores=LogprobOptions(kept=True), **fields)],
    )[0, 0]
    rows = real.logits(real.ids[:30] + reply.tokens[:-1])[29:].numpy()
    for logits, token, score in zip(rows, reply.tokens, reply.scores, strict=True):
        probabilities, deviation = deviations(logits)
        members = typical_set(
            logits, *fields.values(), special_ids=engine.special_ids.special
        )
        assert members[token]
        assert score.surprise()["deviation"] == pytest.approx(
            deviation[token], abs=1e-3
        )
        assert score.kept == (
            members.sum(),
            pytest.approx(probabilities[members].sum(), abs=1e-3),
        )


def test_bfloat16_is_no_worse_than_transformers_own(real):
    def error(logits):
        return (
            (logits.float().log_softmax(-1) - real.logits(real.ids).log_softmax(-1))
            .square()
            .mean()
            .sqrt()
        )

    theirs = real.load(torch.bfloat16)(torch.tensor([real.ids])).logits[0]
    ours = real.our_logits(make_kernels("cpu", torch.bfloat16))
    assert error(ours) <= 1.5 * error(theirs)
    assert (
        len(ours[-1].topk(100).values.unique()) > 95
    )  # the logits themselves are not rounded


def test_int8_stays_close_to_float32(real):
    exact = real.logits(real.ids).log_softmax(-1)
    kernels = CpuKernels(torch.device("cpu"), torch.bfloat16, rounds_activations=True)
    decoder = load(real.name, kernels, to_int8=True)
    rounded = logits_of(decoder, real.ids).log_softmax(-1)
    assert (exact.exp() * (exact - rounded)).sum(
        -1
    ).mean() < 0.01  # in nats: 1% of perplexity
