"""Requests of every kind, and what each gets when it runs alone."""

import random

from tests.engine.driving import new_engine, request, run
from tests.models import random_model, tiny_config
from typica.grammars import ReplyGrammarBuilder, regex_rules
from typica.grammars.compiler import GrammarCompiler
from typica.kernels.cpu.backend import CpuKernels
from typica.model.executor import Executor
from typica.sampling.logprobs import LogprobOptions
from typica.text.tokenizer import byte_tokenizer

TOKENIZER = byte_tokenizer()
END = TOKENIZER.eos_token_id
MODEL = random_model(tiny_config("llama"))


class PaddingKernels(CpuKernels):
    """Pads its replayed steps to a few sizes, and captures them at start-up, as a GPU
    does.
    """

    replays = "graphs"

    def replay_size(self, rows):
        return next(size for size in (1, 4, 8, 16, 64, 512) if size >= rows)


def grammar_of(pattern):
    grammar = ReplyGrammarBuilder({})
    grammar.allow(regex_rules(pattern))
    return GrammarCompiler(TOKENIZER.backend_tokenizer, 259, frozenset([END])).compile(
        grammar.source()
    )


def favouring(text, amount=12):
    return dict.fromkeys(TOKENIZER.encode(text), amount)


KINDS = [
    {"temperature": 0, "scores": LogprobOptions(3), "prompt_scores": LogprobOptions(2)},
    {
        "typical_p": 0.5,
        "typical_p_sigma": 1,
        "typical_p_lambda": 1.5,
        "scores": LogprobOptions(kept=True),
        "n": 2,
    },
    {
        "dry_multiplier": 2,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "logit_bias": favouring("abc"),
    },
    {
        "top_a": 0.1,
        "top_n_sigma": 3,
        "xtc_probability": 0.5,
        "dynamic_temperature": True,
        "dynatemp_max": 2,
    },
    {"banned_strings": ["AB", "bba"], "logit_bias": favouring("abc"), "temperature": 3},
    {
        "stop": ("ca",),
        "logit_bias": favouring("abc"),
        "temperature": 3,
        "min_tokens": 2,
    },
    {"logit_bias": {END: 7}, "custom_token_bans": [1, 2, 3], "top_k": 50},
    {"grammar": "[a-c]{3,20}!", "banned_strings": ["aa"], "temperature": 3},
    {"max_tokens": 0, "prompt_scores": LogprobOptions(1)},
]


def mixed_requests(count, seed, longest_reply=45):
    """Every kind of request, on prompts that share their starts and end near the edges
    of blocks.
    """
    chance = random.Random(seed)
    story = [chance.randrange(256) for _ in range(100)]
    requests = []
    for id in range(count):
        fields = {
            "max_tokens": chance.randint(longest_reply // 3, longest_reply)
        } | KINDS[id % len(KINDS)]
        prompt = story[: chance.choice([1, 28, 31, 32, 33, 62, 64, 90])]
        pattern = fields.pop("grammar", None)
        requests.append(
            (request(id, prompt, seed=id, **fields), pattern and grammar_of(pattern))
        )
    return requests


def alone(decoder, requests):
    return {
        key: reply
        for one in requests
        for key, reply in run(new_engine(decoder), [one]).items()
    }


def outcome(reply):
    return (
        reply.tokens,
        reply.text,
        reply.scores,
        reply.prompt_scores,
        reply.finished[:4],
    )


def count_computed(monkeypatch):
    """The tokens of each step."""
    counts = []
    execute = Executor.execute

    def counted(executor, step, *rest):
        counts.append(sum(len(piece.token_ids) for piece in step.slices))
        return execute(executor, step, *rest)

    monkeypatch.setattr(Executor, "execute", counted)
    return counts
