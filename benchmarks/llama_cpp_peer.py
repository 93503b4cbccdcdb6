"""Runs in llama-cpp-python's environment. Its first argument is one of `COMMANDS`."""

import ctypes
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def read_json(model, name):
    return json.loads(Path(hf_hub_download(model, name)).read_bytes())


def add_metadata(writer, config, tokenizer):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])

    vocabulary = tokenizer["model"]["vocab"]
    merges = tokenizer["model"]["merges"]
    types = [gguf.TokenType.NORMAL] * len(vocabulary)
    for added in tokenizer["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(types)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])


def write_bfloat16(model, path):
    """Converts a Llama-shaped checkpoint that has SmolLM's tokenizer."""
    config = read_json(model, "config.json")
    writer = gguf.GGUFWriter(path, "llama")
    add_metadata(writer, config, read_json(model, "tokenizer.json"))
    # llama.cpp rotates dimension 2i with 2i + 1, and transformers i with i + half.
    head_size = config["hidden_size"] // config["num_attention_heads"]
    neighbours = np.arange(head_size).reshape(2, -1).T.ravel()
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, weight in load_file(hf_hub_download(model, "model.safetensors")).items():
        name = names.get_name(key, [".weight"])
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            heads = weight.reshape(-1, head_size, weight.shape[1])
            weight = heads[:, neighbours].reshape(weight.shape)
        if weight.ndim == 1:
            writer.add_tensor(name, weight.astype(np.float32))
        else:
            bfloat16 = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(name, weight.view(np.uint8), raw_dtype=bfloat16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(model, kind, path):
    """Makes a file such as Q4_K_M with llama.cpp's own quantizer."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        source = f"{folder}/source.gguf"
        target = f"{folder}/target.gguf"
        write_bfloat16(model, source)
        paths = (source.encode(), target.encode())
        if llama_cpp.llama_model_quantize(*paths, ctypes.byref(options)):
            sys.exit(f"llama.cpp could not make {kind}.")
        Path(target).rename(path)


def load(path, **options):
    cores = len(os.sched_getaffinity(0))
    return llama_cpp.Llama(
        path,
        n_ctx=4096,
        n_threads=cores,
        n_threads_batch=cores,
        flash_attn=True,
        verbose=False,
        **options,
    )


def time_requests(path, typical_p):
    """Prints the seconds for each line of work on standard input."""
    llama = load(path)
    for line in sys.stdin:
        prompt, new_tokens, typical = json.loads(line)
        began = time.perf_counter()
        tokens = llama.generate(
            llama.tokenize(prompt.encode()),
            temp=1.0 if typical else 0.0,
            typical_p=float(typical_p) if typical else 1.0,
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            repeat_penalty=1.0,
        )
        assert len(list(itertools.islice(tokens, new_tokens))) == new_tokens
        print(time.perf_counter() - began, flush=True)


def save_logits(path, folder):
    """Saves the ids and the logits of each text in the JSON list on standard input."""
    llama = load(path, logits_all=True)
    for index, text in enumerate(json.load(sys.stdin)):
        ids = llama.tokenize(text.encode(), add_bos=False)
        llama.reset()
        llama.eval(ids)
        np.savez(f"{folder}/{index}.npz", ids=ids, logits=llama.scores[: len(ids)])


COMMANDS = {"write": write, "time": time_requests, "logits": save_logits}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])
