"""Runs the sampler on given logits."""

from array import array

import numpy as np
import torch

from typica.sampling.masks import Bans
from typica.sampling.params import SamplingParams
from typica.sampling.randomness import prompt_digest, stream_of
from typica.sampling.sampler import Sampler
from typica.sampling.state import SamplingState, SpecialIds


def state(
    prompt=(0,), reply=(), seed=0, end_ids=(), breakers=(), vocab_size=8, **fields
):
    """`vocab_size` matters only with bans."""
    params = SamplingParams(**fields)
    return SamplingState(
        params,
        array("i", [*prompt, *reply]),
        prompt_length=len(prompt),
        stream=stream_of(seed, prompt_digest(array("i", prompt))),
        bans=Bans(params, end_ids, (), vocab_size),
        dry_breakers=frozenset(breakers),
    )


def sample(kernels, logits, states, special=(), newline=None):
    """The logits that each row was drawn from, and the tokens.

    By default the last token is the newline.
    """
    logits = torch.tensor(np.array(logits), dtype=torch.float32, device=kernels.device)
    rows, vocab_size = logits.shape
    special_ids = SpecialIds(
        frozenset(), frozenset(special), vocab_size - 1 if newline is None else newline
    )
    draw = Sampler(kernels, vocab_size, special_ids, rows).sample(logits, states)
    tokens = draw.wait().tokens
    return logits.cpu().numpy(), tokens


def kept(kernels, logits, **fields):
    """The ids that survive in one row."""
    return np.flatnonzero(
        np.isfinite(sample(kernels, [logits], [state(**fields)])[0][0])
    ).tolist()


def softmax(logits):
    weights = np.exp(np.asarray(logits, np.float64) - np.max(logits))
    return weights / weights.sum()
