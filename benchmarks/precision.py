"""Measures what a setting costs in precision.

The engines run in this process, since the KL divergence needs every token's logprob.
"""

import math
from array import array
from typing import NamedTuple

import torch
from torch.nn import functional

from typica.engine.config import EngineConfig
from typica.engine.startup import start_engine
from typica.kernels.operands import BLOCK_SIZE
from typica.model.step import InputSlice, StepInput
from typica.text.tokenizer import byte_tokenizer


class Loss(NamedTuple):
    """Means over all tokens. The last two compare with the first of the settings."""

    perplexity: float
    kl: float
    agreement: float  # on the likeliest token


@torch.inference_mode()
def losses(model, settings, passages):
    """Returns a `Loss` for each of the settings, over passages of token ids."""
    executors = [start_executor(model, changes) for changes in settings]
    sums = torch.zeros(len(executors), len(Loss._fields), dtype=torch.float64)
    for ids in passages:
        for start, chunk in _chunks(ids[:-1], executors[0]):
            targets = torch.tensor(ids[start + 1 : start + 1 + len(chunk)])
            results = [logprobs_of(executor, start, chunk) for executor in executors]
            for row, logprobs in zip(sums, results, strict=True):
                row += _summed_losses(logprobs, results[0], targets)
    means = sums / sum(len(ids) - 1 for ids in passages)
    return [Loss(math.exp(surprisal), *others) for surprisal, *others in means.tolist()]


def start_executor(model, changes):
    settings = {"device": "cpu", "dtype": "bfloat16", "kv_cache_gb": 0.5} | changes
    config = EngineConfig(model=model, **settings)
    return start_engine(config, byte_tokenizer()).executor


def _chunks(ids, executor):
    length = executor.capacity.max_logit_rows
    return [
        (start, ids[start : start + length]) for start in range(0, len(ids), length)
    ]


def logprobs_of(executor, start, chunk):
    """The executor must have run the `start` tokens that come before the chunk."""
    groups = len(executor.layout.groups)
    length = math.ceil((start + len(chunk)) / BLOCK_SIZE)
    blocks = executor.blocks[: groups * length]
    tables = [array("i", blocks[group::groups]) for group in range(groups)]
    step = StepInput([InputSlice(chunk, start, tables, draws=len(chunk))])
    return executor.execute(step).draw_logits.log_softmax(-1)


def _summed_losses(logprobs, baseline, targets):
    surprisal = functional.nll_loss(logprobs, targets, reduction="sum")
    kl = functional.kl_div(logprobs, baseline, reduction="sum", log_target=True)
    agreeing = (logprobs.argmax(-1) == baseline.argmax(-1)).sum()
    return torch.stack([surprisal, kl, agreeing])
