"""Drives an engine in this process."""

import tempfile
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from typica.engine.engine import Engine
from typica.engine.messages import (
    Failed,
    Finished,
    Prompt,
    PromptScored,
    Request,
    Token,
)
from typica.model.capacity import Capacity
from typica.model.checkpoint import Checkpoint
from typica.model.executor import Executor
from typica.model.loading import load_decoder
from typica.model.step import InputSlice, StepInput
from typica.sampling.params import OFF, SamplingParams
from typica.sampling.state import SpecialIds
from typica.text.tokenizer import byte_tokenizer
from typica.text.vocabulary import Vocabulary

CONTEXT = 256


def load(name, kernels, context=CONTEXT, **options):
    decoder = load_decoder(Checkpoint.open(str(name)), kernels, context, **options)
    decoder.verify()
    return decoder


def decoder_of(model, kernels, context=CONTEXT):
    """Saves a transformers model, and loads it as the server would."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return load(folder, kernels, context)


def new_engine(
    decoder,
    tokenizer=None,
    *,
    blocks=64,
    sequences=16,
    tokens=256,
    context=CONTEXT,
    replay=False,
    overlap=False,
    drafter=None,
):
    tokenizer = tokenizer or byte_tokenizer()
    vocabulary = Vocabulary(tokenizer)
    special_ids = SpecialIds.within(
        decoder.vocab_size, [tokenizer.eos_token_id], vocabulary.special_ids, 0
    )
    context = min(context, 32 * blocks)
    capacity = Capacity(blocks, context, sequences, max(tokens, sequences))
    executor = Executor(decoder, capacity, replay=replay)
    executor.capture_graphs()
    return Engine(executor, vocabulary, special_ids, overlap=overlap, drafter=drafter)


def logits_of(decoder, token_ids, cuts=()):
    """The logits after each token, from a step for each part between the cuts."""
    blocks = [5, 2, 7, 1, 3, 6, 4]
    capacity = Capacity(14, CONTEXT, 2, 64 if cuts else len(token_ids))
    executor = Executor(decoder, capacity, replay=bool(cuts))
    if decoder.kernels.device.type == "cuda":
        executor.capture_graphs()
    groups = range(len(executor.layout.groups))
    tables = [array("i", [block + 7 * group for block in blocks]) for group in groups]
    logits = []
    for start, end in pairwise([0, *cuts, len(token_ids)]):
        piece = InputSlice(token_ids[start:end], start, tables, draws=end - start)
        logits.append(executor.execute(StepInput([piece])).draw_logits.clone())
    return torch.cat(logits).cpu()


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
