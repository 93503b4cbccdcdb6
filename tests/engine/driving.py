"""Drives an engine in this process."""

import copy
from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from typica.engine.loop import Capacity, Engine
from typica.engine.messages import (
    Failed,
    Finished,
    Prompt,
    PromptScored,
    Request,
    Token,
)
from typica.engine.startup import build_decoder
from typica.sampling.params import OFF, SamplingParams
from typica.sampling.state import SpecialIds
from typica.text.tokenizer import byte_tokenizer
from typica.text.vocabulary import Vocabulary

CONTEXT = 256


def decoder_of(model, kernels):
    decoder = build_decoder(
        copy.deepcopy(model).to(kernels.device, kernels.dtype), kernels, CONTEXT
    )
    decoder.verify()
    return decoder


def new_engine(
    decoder,
    tokenizer=None,
    *,
    blocks=64,
    sequences=16,
    tokens=256,
    replay=False,
    overlap=False,
):
    tokenizer = tokenizer or byte_tokenizer()
    vocabulary = Vocabulary(tokenizer)
    notable = SpecialIds.within(
        decoder.vocab_size, [tokenizer.eos_token_id], vocabulary.special_ids, 0
    )
    capacity = Capacity(
        blocks, min(CONTEXT, 32 * blocks), sequences, max(tokens, sequences)
    )
    engine = Engine(
        decoder, vocabulary, notable, capacity, replay=replay, overlap=overlap
    )
    engine.capture_graphs()
    return engine


def request(id, prompt, max_tokens=8, n=1, seed=0, **fields):
    params = SamplingParams(
        **{name: fields.pop(name) for name in list(fields) if name in OFF}
    )
    tokens = array("i", prompt)
    prompts = [Prompt(tokens, seed + 2**32 * choice, choice) for choice in range(n)]
    return Request(
        id=id, prompts=prompts, params=params, max_tokens=max_tokens, **fields
    )


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    text: str = ""
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    finished: Finished | None = None
    failed: Failed | None = None


def run(engine, requests, each_step=lambda step: None):
    """The replies by request id and sequence."""
    for one in requests:
        engine.add(*one) if isinstance(one, tuple) else engine.add(one)
    replies = defaultdict(Reply)
    for step in range(100_000):
        if engine.is_idle:
            assert engine.load.blocks_used == 0
            return replies
        for event in engine.step():
            reply = replies[event.request, getattr(event, "sequence", 0)]
            assert not reply.finished and not reply.failed
            match event:
                case Token():
                    reply.tokens.append(event.id)
                    reply.text += event.text
                    reply.scores.append(event.score)
                case PromptScored():
                    reply.prompt_scores += event.scores
                case Finished():
                    reply.finished = event
                case Failed():
                    reply.failed = event
        each_step(step)
    raise AssertionError("the engine never finished")
