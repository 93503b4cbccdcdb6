"""Measures how far Typica and llama.cpp are from the float32 expansion of a GGUF file.

It also checks that the two give the same token ids.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks import contenders
from benchmarks.gguf_speed import KINDS
from benchmarks.precision import logprobs_of, start_executor
from benchmarks.prose import LARGE_MODEL, Prose, add_texts_option
from benchmarks.tables import print_head, print_row
from typica.text.tokenizer import load_tokenizer

PASSAGE_TOKENS = 250  # they fit in one step


def typicas_logprobs(path, passages, dtype):
    executor = start_executor(str(path), {"dtype": dtype})
    return [logprobs_of(executor, 0, ids) for ids in passages]


def llama_cpps_logprobs(path, python, texts, passages):
    with tempfile.TemporaryDirectory() as folder:
        command = [python, contenders.LLAMA_CPP_PEER, "logits", path, folder]
        subprocess.run(command, input=json.dumps(texts), text=True, check=True)
        for index, ids in enumerate(passages):
            saved = np.load(f"{folder}/{index}.npz")
            assert saved["ids"].tolist() == ids, "the token ids differ"
            yield torch.from_numpy(saved["logits"]).log_softmax(-1)


def mean_kl(exact, approximate):
    pairs = zip(exact, approximate, strict=True)
    return statistics.mean((p.exp() * (p - q)).sum(-1).mean().item() for p, q in pairs)


@torch.inference_mode()
def main():
    parser = add_texts_option(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--peers", type=Path, default=Path(".peers"))
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    parser.add_argument("--passages", type=int, default=4)
    arguments = parser.parse_args()
    python = arguments.peers / "llama/bin/python"
    prose = Prose(arguments.model, arguments.texts)
    texts = prose.texts(arguments.passages, PASSAGE_TOKENS)

    print_head("mean KL in nats", "Typica", "llama.cpp")
    for kind in arguments.kinds:
        path = contenders.gguf_file(arguments.model, kind, python)
        tokenizer = load_tokenizer(str(path))
        passages = [tokenizer.encode(text) for text in texts]
        exact = typicas_logprobs(path, passages, "float32")
        ours = mean_kl(exact, typicas_logprobs(path, passages, "auto"))
        theirs = mean_kl(exact, llama_cpps_logprobs(path, python, texts, passages))
        print_row(kind, f"{ours:.5f}", f"{theirs:.5f}")


if __name__ == "__main__":
    main()
