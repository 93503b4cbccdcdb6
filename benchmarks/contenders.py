"""Typica and its peers behind one call: seconds to continue some prompts, all sent at
once.
"""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import servers

TYPICAL_P = 0.5
LLAMA_CPP_PEER = Path(__file__).with_name("llama_cpp_peer.py")


def over_http(server, *, has_typical=True):
    def seconds(prompts, new_tokens, typical):
        sampling = {"temperature": 1.0 if typical else 0.0, "top_p": 1.0}
        if typical and has_typical:
            sampling["typical_p"] = TYPICAL_P
        streams = server.streams(
            [
                {"prompt": p, "max_tokens": new_tokens, "ignore_eos": True, **sampling}
                for p in prompts
            ]
        )
        assert all(
            stream.usage["completion_tokens"] == new_tokens for stream in streams
        )
        return len(prompts) * new_tokens / servers.tokens_per_second(streams)

    return seconds


@contextmanager
def typica(model, *options):
    with servers.typica(model, *options) as server:
        yield over_http(server)


@contextmanager
def vllm(model, python):
    """It has no typical sampling, so it samples plainly.

    It is paused between turns, in case it polls.
    """
    command = [
        python,
        "-m",
        "vllm.entrypoints.openai.api_server",
        "--model",
        model,
        "--host",
        "127.0.0.1",
    ]
    environment = {"VLLM_CPU_KVCACHE_SPACE": "4", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with servers.running(
        [*command, "--dtype", "bfloat16", "--generation-config", "vllm"], environment
    ) as server:

        def seconds(*workload):
            os.killpg(server.process.pid, signal.SIGCONT)
            try:
                return over_http(server, has_typical=False)(*workload)
            finally:
                os.killpg(server.process.pid, signal.SIGSTOP)

        yield seconds


def gguf_file(model, kind, python):
    """Has llama.cpp make the file once, and keeps it beside its environment."""
    path = python.parents[2] / "gguf" / f"{model.partition('/')[2]}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        command = [python, LLAMA_CPP_PEER, "write", model, kind, path]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return path


@contextmanager
def llama_cpp(path, python):
    """It runs in process, with no HTTP to pay for, and takes one stream only."""
    command = [python, LLAMA_CPP_PEER, "time", path, str(TYPICAL_P)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def seconds(prompts, new_tokens, typical):
            if len(prompts) > 1:
                return None
            print(
                json.dumps([prompts[0], new_tokens, typical]),
                file=process.stdin,
                flush=True,
            )
            return float(process.stdout.readline())

        yield seconds


def transformers_generate(model, tokenizer):
    def seconds(prompts, new_tokens, typical):
        sampling = {
            "do_sample": True,
            "typical_p": TYPICAL_P,
            "top_k": 0,
            "top_p": 1.0,
            "temperature": 1.0,
        }
        began = time.perf_counter()
        inputs = tokenizer(
            prompts, return_tensors="pt", padding=True, padding_side="left"
        ).to(model.device)
        model.generate(
            **inputs,
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            pad_token_id=tokenizer.pad_token_id,
            **(sampling if typical else {"do_sample": False}),
        ).cpu()
        return time.perf_counter() - began

    return seconds


@contextmanager
def transformers(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    yield transformers_generate(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16), tokenizer
    )
