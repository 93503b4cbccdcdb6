"""Times the sampler alone, on a real model's logits, beside transformers' typical
filter and draw.
"""

import argparse
import statistics
import time
from array import array

import torch
from transformers import AutoModelForCausalLM, TypicalLogitsWarper

from benchmarks.floors import wait_for_device
from benchmarks.prose import MODEL, Prose, add_texts_option
from benchmarks.tables import print_head, print_row
from typica.kernels.devices import choose_kernels
from typica.sampling.masks import Bans
from typica.sampling.params import SamplingParams
from typica.sampling.sampler import Sampler
from typica.sampling.state import SamplingState, SpecialIds

EXTENDED = {
    "typical_p": 0.5,
    "typical_p_sigma": 0.5,
    "typical_p_lambda": 1.5,
    "typical_p_delta": 0.2,
}
PENALTIES = {
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "presence_penalty": 0.2,
}


def median_seconds(sample, buffer, batches):
    """Each batch is copied into `buffer` off the clock, since filters work in place."""
    times = []
    for batch in batches:
        buffer.copy_(batch)
        wait_for_device()
        began = time.perf_counter()
        sample()
        wait_for_device()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def typical_sampling(buffer, *, tuned=True):
    """All of a step's sampling, with σ, λ and δ on: staging, statistics, the band and
    the draw.
    """
    kernels = choose_kernels(buffer.device, torch.float32, tuned=tuned, max_sequences=1)
    rows, vocab_size = buffer.shape
    special_ids = SpecialIds.within(vocab_size, [2], range(17), 0)
    sampler = Sampler(kernels, vocab_size, special_ids, rows)
    params = SamplingParams(**EXTENDED)
    no_bans = Bans(params, (), (), buffer.shape[1])
    states = [
        SamplingState(params, array("i", [0]), 1, stream, no_bans)
        for stream in range(len(buffer))
    ]
    return lambda: sampler.sample(buffer, states)


def typicas_seconds(batches):
    buffer = batches[0].clone()
    return median_seconds(typical_sampling(buffer), buffer, batches)


def transformers_seconds(batches):
    buffer = batches[0].clone()
    warper = TypicalLogitsWarper(EXTENDED["typical_p"])
    return median_seconds(
        lambda: torch.multinomial(warper(None, buffer).softmax(-1), 1), buffer, batches
    )


@torch.inference_mode()
def main():
    parser = add_texts_option(argparse.ArgumentParser(description=__doc__))
    ids = Prose(MODEL, parser.parse_args().texts).ids(960)
    logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(
        torch.tensor([ids])
    ).logits[0]
    print_head("rows", "Typica", "transformers", "ratio")
    for rows in (1, 64):
        ours = typicas_seconds(logits.split(rows))
        theirs = transformers_seconds(logits.split(rows))
        print_row(
            rows,
            f"{ours * 1e6:.0f} µs",
            f"{theirs * 1e6:.0f} µs",
            f"{theirs / ours:.0f}x",
        )


if __name__ == "__main__":
    main()
