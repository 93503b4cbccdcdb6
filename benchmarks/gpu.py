"""Times the sampler, the host's share of a step, and Llama-3.1-8B's shape through the
server, on a GPU. It then times that shape as Q4_K_M beside bfloat16.

The weights are random, so it downloads nothing.
"""

import argparse
import json
import random
import statistics
import string
import tempfile
import time
from array import array
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context

import torch

from benchmarks import host, servers
from benchmarks.floors import Machine, wait_for_device
from benchmarks.q4_k_m import random_q4_k_m
from benchmarks.sampler import EXTENDED, typical_sampling
from benchmarks.shapes import LLAMA_8B, REHEARSAL
from benchmarks.tables import print_head, print_row
from typica.engine.config import EngineConfig
from typica.engine.messages import Prompt, Request, Token
from typica.engine.startup import start_engine
from typica.sampling.params import SamplingParams
from typica.text.tokenizer import byte_tokenizer

WORKLOADS = [
    (1, 125, 0.8),
    (64, 1000, 0.7),
]  # streams, context, and the share of the floor to reach
NEW_TOKENS = 256
QUANTIZED_STREAMS = (1, 16)
# Random weights give nearly level logits. This temperature brings their entropy down to
# a real model's.
SHARP = {"temperature": 0.25}


def device_seconds(sample, buffer, batches):
    """As in a step: the launches queue behind other work, and the logits have just been
    written.
    """
    matrix = torch.randn(8192, 8192, device=buffer.device, dtype=torch.bfloat16)
    times = []
    for batch in batches:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        for _ in range(4):
            matrix @ matrix
        buffer.copy_(batch)
        start.record()
        sample()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times)


def time_sampler(vocab_size):
    print_head("rows", "the sampler's time on the device", "sort-based torch", "ratio")
    for rows in (1, 64, 128, 256):
        # Zipf's law, steep enough for an entropy of 2 to 3 nats, as in a real model.
        ranks = torch.rand(4, rows, vocab_size, device="cuda").argsort(-1) + 1
        batches = list(-1.6 * ranks.log()) * 5
        buffer = batches[0].clone()
        ours, sorting = (
            device_seconds(typical_sampling(buffer, tuned=tuned), buffer, batches)
            for tuned in (True, False)
        )
        print_row(
            rows,
            f"{ours * 1e6:.0f} µs",
            f"{sorting * 1e6:.0f} µs",
            f"{sorting / ours:.1f}x",
        )


@torch.inference_mode()
def time_in_process(folder, device, config):
    machine = Machine.measure(device)
    if device == "cuda":
        time_sampler(config.vocab_size)
    settings = EngineConfig(
        model=folder, device=device, load_format="dummy", max_num_seqs=256
    )
    engine = start_engine(settings, byte_tokenizer())
    # The device is idle when each step starts, so the step's one wait takes no time.
    host.print_host_times(
        engine, ["typical", "with penalties"], (1, 256), (200,), wait_for_device
    )
    return machine


def in_a_new_process(function, *arguments):
    """Its memory is then free again for whatever comes next."""
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        return apart.submit(function, *arguments).result()


def engine_rate(engine, streams, context=125):
    """Returns the tokens per second of greedy streams, from their first token on."""
    prompts = [
        Prompt(array("i", random.choices(range(256), k=context)), 0, choice)
        for choice in range(streams)
    ]
    params = SamplingParams(temperature=0, ignore_eos=True)
    engine.add(Request(id=0, prompts=prompts, params=params, max_tokens=NEW_TOKENS))
    while not any(isinstance(event, Token) for event in engine.step()):
        pass
    began = time.perf_counter()
    tokens = 0
    while not engine.is_idle:
        tokens += sum(isinstance(event, Token) for event in engine.step())
    return tokens / (time.perf_counter() - began)


@torch.inference_mode()
def engine_rates(folder, device, is_quantized):
    settings = EngineConfig(
        model=folder,
        device=device,
        load_format="dummy",
        max_num_seqs=max(QUANTIZED_STREAMS),
        max_model_len=1024,
        kv_cache_gb=1,
        # A rehearsal need not wait for the CPU's kernels to compile.
        kernels="tuned" if device == "cuda" else "reference",
    )
    with random_q4_k_m() if is_quantized else nullcontext():
        engine = start_engine(settings, byte_tokenizer())
    if engine.fallbacks:
        raise RuntimeError(f"Slower forms are in use: {engine.fallbacks}")
    return [engine_rate(engine, streams) for streams in QUANTIZED_STREAMS]


def time_quantized(folder, device):
    dense = in_a_new_process(engine_rates, folder, device, False)
    quantized = in_a_new_process(engine_rates, folder, device, True)
    print("\nTokens per second in the engine. The target for one stream is 2x.")
    print_head("streams", "bfloat16", "Q4_K_M", "ratio")
    for streams, before, after in zip(QUANTIZED_STREAMS, dense, quantized, strict=True):
        print_row(streams, f"{before:.0f}", f"{after:.0f}", f"{after / before:.2f}x")


def random_prompts(count, length):
    return [
        "".join(random.choices(string.ascii_letters, k=length)) for _ in range(count)
    ]


def decode_rates(server, prompts, samplings):
    """Each one's best of two turns, after a turn that puts the prompts in the prefix
    cache.
    """

    def rate(sampling):
        fields = {"max_tokens": NEW_TOKENS, "ignore_eos": True, **sampling}
        return servers.tokens_per_second(
            server.streams([{"prompt": prompt, **fields} for prompt in prompts])
        )

    server.streams([{"prompt": prompt, "max_tokens": 1} for prompt in prompts])
    turns = [list(map(rate, samplings)) for _ in range(2)]
    return list(map(max, zip(*turns, strict=True)))


def time_serving(server, config, machine):
    print(f"\nTokens per second while decoding. The floor is from {machine}.")
    print_head(
        "streams",
        "context",
        "greedy",
        "of the floor",
        "target",
        "typical",
        "beside greedy",
    )
    for streams, context, target in WORKLOADS:
        greedy, typical = decode_rates(
            server, random_prompts(streams, context), [{"temperature": 0}, EXTENDED]
        )
        floor = streams / machine.step(config, streams, context + NEW_TOKENS / 2)
        shares = f"{greedy / floor:.0%}", f"{target:.0%}"
        print_row(
            streams,
            context,
            f"{greedy:.0f}",
            *shares,
            f"{typical:.0f}",
            f"{typical / greedy - 1:+.1%}",
        )


def compare_seeded_texts(server, count=16, length=32):
    """Each prompt alone, alone again, and then with the others.

    They are too short to be cached.
    """

    def replies(prompts, sampling):
        body = {
            "prompt": prompts,
            "max_tokens": length,
            "seed": 1,
            "ignore_eos": True,
            "trace": True,
        }
        choices = json.loads(server.post("/v1/completions", body | sampling))["choices"]
        return [[token["id"] for token in choice["trace"]] for choice in choices]

    def changes(ours, theirs):
        agreeing = [
            next(
                (place for place in range(length) if one[place] != other[place]), length
            )
            for one, other in zip(ours, theirs, strict=True)
        ]
        changed = sum(places < length for places in agreeing)
        rate = changed / (sum(agreeing) + changed)
        return f"{changed} of {count} texts; {rate:.1%} a token"

    prompts = random_prompts(count, 24)
    print_head("seeded texts that change", "when sent again", "in a batch")
    for name, sampling in [("plain", SHARP), ("typical", SHARP | EXTENDED)]:
        alone, again = (
            [replies([prompt], sampling)[0] for prompt in prompts] for _ in range(2)
        )
        print_row(
            name, changes(alone, again), changes(alone, replies(prompts, sampling))
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="try this script on a tiny shape, on the CPU",
    )
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        parser.exit(1, "torch sees no GPU here.\n")
    device, config = ("cpu", REHEARSAL) if rehearse else ("cuda", LLAMA_8B)
    print("A rehearsal on the CPU" if rehearse else torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        machine = in_a_new_process(time_in_process, folder, device, config)
        with servers.typica(
            folder, "--load-format", "dummy", "--device", device
        ) as server:
            print(f"\nThe server was ready in {server.start_seconds:.0f} s.")
            if b"\ntypica_fallbacks 0.0\n" not in server.get("/metrics"):
                parser.exit(
                    1, "Something was replaced by a slower form: run `typica doctor`.\n"
                )
            time_serving(server, config, machine)
            compare_seeded_texts(server)
        time_quantized(folder, device)


if __name__ == "__main__":
    main()
