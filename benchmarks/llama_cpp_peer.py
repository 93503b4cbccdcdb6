"""Runs in llama-cpp-python's environment.

For each line of work on standard input, prints its seconds.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from llama_cpp import Llama
from safetensors.numpy import load_file


def write_gguf(model, precision, path):
    """For a Llama-shaped checkpoint with SmolLM's tokenizer."""
    config, tokenizer = (
        json.loads(Path(hf_hub_download(model, name)).read_bytes())
        for name in ("config.json", "tokenizer.json")
    )
    writer = gguf.GGUFWriter(path, "llama")
    for add, key in [
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_bos_token_id, "bos_token_id"),
        (writer.add_eos_token_id, "eos_token_id"),
    ]:
        add(config[key])
    vocabulary = tokenizer["model"]["vocab"]
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges(
        [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    )

    # llama.cpp turns dimension 2i with 2i + 1, where transformers turns i with i +
    # half.
    head_size = config["hidden_size"] // config["num_attention_heads"]
    neighbours = np.arange(head_size).reshape(2, -1).T.ravel()
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(hf_hub_download(model, "model.safetensors")).items():
        weight = stored.astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.reshape(-1, head_size, weight.shape[1])[
                :, neighbours
            ].reshape(weight.shape)
        kind = gguf.GGMLQuantizationType[precision if weight.ndim == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, [".weight"]),
            gguf.quantize(weight, kind),
            raw_dtype=kind,
        )
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def main(model, precision, typical_p):
    cores = len(os.sched_getaffinity(0))
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        write_gguf(model, precision, file.name)
        llama = Llama(
            file.name,
            n_ctx=4096,
            n_threads=cores,
            n_threads_batch=cores,
            flash_attn=True,
            verbose=False,
        )
        for line in sys.stdin:
            prompt, new_tokens, typical = json.loads(line)
            sampling = (
                {"temp": 1.0, "typical_p": float(typical_p)}
                if typical
                else {"temp": 0.0}
            )
            began = time.perf_counter()
            tokens = llama.generate(
                llama.tokenize(prompt.encode()),
                top_k=0,
                top_p=1.0,
                min_p=0.0,
                repeat_penalty=1.0,
                **sampling,
            )
            assert len(list(itertools.islice(tokens, new_tokens))) == new_tokens
            print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
