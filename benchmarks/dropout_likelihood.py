"""What BPE-dropout in the prompt does to the likelihood of the text that really
follows.

python benchmarks/dropout_likelihood.py FILE...
"""

import argparse
import math
from pathlib import Path
from statistics import fmean, stdev

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from typica import BPEDropout

PROBABILITIES = (0, 0.1, 0.3, 1)
PASSAGES_PER_FILE = 6
PROMPT_WORDS = 60
CONTINUATION_WORDS = 25


def passages(file: Path) -> list[tuple[str, str]]:
    """Prompts with their continuations, evenly spread over the file."""
    words = file.read_text("utf-8-sig").split()
    stride = len(words) // PASSAGES_PER_FILE
    if stride < PROMPT_WORDS + CONTINUATION_WORDS:
        raise SystemExit(f"{file} has too few words for {PASSAGES_PER_FILE} passages.")
    cuts = [number * stride + PROMPT_WORDS for number in range(PASSAGES_PER_FILE)]
    return [
        (
            " ".join(words[cut - PROMPT_WORDS : cut]),
            " " + " ".join(words[cut : cut + CONTINUATION_WORDS]),
        )
        for cut in cuts
    ]


@torch.inference_mode()
def surprisal(
    model: PreTrainedModel, prompt: list[int], continuation: list[int]
) -> float:
    """Nats per token of the continuation."""
    logits = model(
        torch.tensor([prompt + continuation[:-1]]), logits_to_keep=len(continuation)
    ).logits
    return torch.nn.functional.cross_entropy(
        logits[0], torch.tensor(continuation)
    ).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "files", type=Path, nargs="+", help="text with spaces between its words"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    cases = [passage for file in arguments.files for passage in passages(file)]

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    dropout = BPEDropout(tokenizer)
    continuations = [
        tokenizer.encode(text, add_special_tokens=False) for _, text in cases
    ]

    print(
        f"{len(cases)} passages\n"
        "p    prompt tokens  nats per token  change (standard error)  perplexity"
    )
    nats = {}
    for p in PROBABILITIES:
        prompts = [
            dropout.encode(text, p, seed=seed) for seed, (text, _) in enumerate(cases)
        ]
        nats[p] = [
            surprisal(model, *pair) for pair in zip(prompts, continuations, strict=True)
        ]
        changes = [
            dropped - ordinary
            for dropped, ordinary in zip(nats[p], nats[0], strict=True)
        ]
        mean = fmean(nats[p])
        error = stdev(changes) / math.sqrt(len(changes))
        print(
            f"{p:<5}{fmean(map(len, prompts)):13.0f}{mean:16.2f}"
            f"{fmean(changes):+18.2f} ({error:.2f}){math.exp(mean):12.1f}"
        )


if __name__ == "__main__":
    main()
