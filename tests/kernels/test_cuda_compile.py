"""Compiles the Triton kernels for real cards, as real models launch them, with no GPU.

The interpreter and the compiler cannot share a process, so the tests run this file as a
script. There the backend works on tensors without storage, and each launch compiles its
kernel and goes no further.
"""

import json
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.quantized import random_weight
from typica.kernels.operands import Attention, Band, Batch, Linear, Norm, Penalties
from typica.kernels.weight import DenseWeight

pytestmark = pytest.mark.cuda

# This is the shared memory that a program may have, by compute capability.
SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
SPILLED_BYTES = 64  # for each thread


@dataclass(frozen=True)
class Model:
    width: int
    inner_width: int
    vocab: int
    attention: Attention
    dtype: torch.dtype = torch.bfloat16
    activation: str = "silu"
    classic: bool = False  # layer norm, no gate and no rotation
    head_norms: bool = False
    soft_cap: float = 0.0


LLAMA = Model(4096, 14336, 128256, Attention(32, 8, 128, 1.0))
GPT_2 = Model(
    768,
    3072,
    50257,
    Attention(12, 12, 64, 1.0),
    torch.float32,
    "gelu_tanh",
    classic=True,
)
GEMMA_2 = Model(
    3584, 14336, 256000, Attention(16, 8, 256, 1.0, 4096, 50.0), activation="gelu_tanh"
)
MODELS = {
    "Llama-3.1-8B": LLAMA,
    "Llama-3.1-8B in float16": replace(LLAMA, dtype=torch.float16),
    "Qwen2.5-7B": Model(3584, 18944, 152064, Attention(28, 4, 128, 1.0)),
    "Gemma-2-9B": replace(GEMMA_2, soft_cap=30.0),
    "Gemma-3-4B": Model(
        2560,
        10240,
        262208,
        Attention(8, 4, 256, 1.0, 1024),
        activation="gelu_tanh",
        head_norms=True,
    ),
    "Phi-3-mini": Model(
        3072, 8192, 32064, Attention(32, 32, 96, 1.0, 2047), torch.float16
    ),
    "SmolLM2-135M": Model(576, 1536, 49152, Attention(9, 3, 64, 1.0)),
    "GPT-2": GPT_2,
}
for name in ("Llama-3.1-8B", "Gemma-2-9B", "Phi-3-mini", "GPT-2"):
    attention = replace(MODELS[name].attention, int8_cache=True)
    MODELS[f"{name}, int8 cache"] = replace(MODELS[name], attention=attention)
# These have the usual vocabulary, the largest, and one of an odd size.
SAMPLED = ["Llama-3.1-8B", "Gemma-3-4B", "GPT-2"]


@dataclass(frozen=True)
class Quantized:
    form: str
    outputs: int
    inputs: int
    dtype: torch.dtype = torch.bfloat16
    is_head: bool = False
    has_bias: bool = False
    soft_cap: float = 0.0


QUANTIZED = {
    "Q4_K": Quantized("Q4_K", 28672, 4096),
    "Q6_K": Quantized("Q6_K", 128256, 4096, is_head=True),
    "Q8_0": Quantized("Q8_0", 4096, 14336),
    "GPTQ": Quantized("act-order", 3584, 18944, torch.float16, has_bias=True),
}
# These are compiled only for the oldest card, which has no FP8, and for the H100.
RARER = {
    "Q2_K": Quantized("Q2_K", 5120, 32768),
    "an odd head": Quantized("int8", 50257, 608, is_head=True, soft_cap=30.0),
    "IQ4_XS": Quantized("IQ4_XS", 4096, 4096),
    "FP8": Quantized("fp8", 4096, 4096),
    "Q4_K in float32": Quantized("Q4_K", 2048, 2048, torch.float32),
}
WARM_UP_ROWS = [3, 11, 67]
LATER_ROWS = [1, 8, 16, 64, 512]

# Each step gives its tokens, its sequences and the width of its block tables.
WARM_UP_STEPS = [(40, 2, 3), (2, 2, 300)]
LATER_STEPS = [(1, 1, 1), (64, 64, 4096), (7, 7, 33), (2048, 1, 64), (99, 17, 500)]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def unaligned(*shape, dtype=torch.float32):
    """Returns a small operand as serving does: cut from a buffer at any offset."""
    offset = shape[0]
    buffer = empty(offset + math.prod(shape), dtype=dtype)
    return buffer[offset:].view(shape)


def integers(*shape):
    return unaligned(*shape, dtype=torch.int32)


def run_model(kernels, model, tokens, sequences, table_width):
    attention = model.attention
    head_size = attention.head_size
    if not model.classic:
        attention = replace(attention, rope_table=empty(8192, head_size))
    if model.head_norms:
        head_norm = Norm(empty(head_size), 1e-6)
        attention = replace(attention, query_norm=head_norm, key_norm=head_norm)
    batch = Batch(
        positions=integers(tokens),
        slot_mapping=integers(tokens),
        query_starts=integers(sequences + 1),
        block_tables=integers(sequences, table_width),
        rope_rows=integers(tokens),
    )
    table = empty(model.vocab, model.width, dtype=model.dtype)
    norm = Norm(empty(model.width), 1e-5, empty(model.width) if model.classic else None)
    up_outputs = model.inner_width if model.classic else 2 * model.inner_width
    up = empty(up_outputs, model.width, dtype=model.dtype)
    qkv_width = (attention.heads + 2 * attention.kv_heads) * head_size
    qkv = empty(tokens, qkv_width, dtype=model.dtype)
    logits = empty(sequences, model.vocab)

    residual = kernels.embed(table, batch.positions)
    x = kernels.norm(residual, norm, kernels.norm(residual, norm))
    kernels.attend(qkv, attention, kernels.new_caches([[attention]], 4096)[0][0], batch)
    is_gated = not model.classic
    kernels.linear(x, Linear([DenseWeight(up)], None, model.activation, is_gated))
    kernels.logits(x[:sequences], Linear([DenseWeight(table)]), model.soft_cap, logits)


def quantized_like(form, outputs, inputs):
    """Returns a weight of any size in that form, with no storage."""
    sample = random_weight(form, 1, inputs).to(torch.device("meta"))
    return sample.take_outputs(integers(outputs))


def run_quantized(kernels, case, weight, rows):
    x = empty(rows, weight.inputs, dtype=kernels.dtype)
    bias = empty(weight.outputs, dtype=kernels.dtype) if case.has_bias else None
    layer = Linear([weight], bias)
    if case.is_head:
        kernels.embed(weight, integers(rows))
        kernels.logits(x, layer, case.soft_cap, empty(rows, weight.outputs))
    else:
        kernels.linear(x, layer)


def run_sampler(kernels, vocab, rows):
    logits = empty(rows, vocab)
    each = unaligned(rows)
    stats = kernels.row_stats(logits)
    kernels.row_stats(logits, counts=True)
    penalties = Penalties(
        rows=integers(rows),
        slots=integers(rows),
        since=each,
        repetition=each,
        frequency=each,
        presence=each,
        last_seen=empty(4, vocab),
        counts=empty(4, vocab),
    )
    kernels.penalise(logits, penalties)
    kernels.keep_allowed(logits, integers(rows, math.ceil(vocab / 32)))
    kernels.keep_between(logits, each, each)
    kernels.keep_band(logits, Band(stats.peak, each))
    kernels.keep_band(logits, Band(stats.peak, each, stats.log_total))
    unscaled = empty(vocab, dtype=torch.uint8)
    typical = Band(stats.mean, each, stats.log_total, each, unscaled, each, each)
    kernels.keep_band(logits, typical)
    kernels.draw(logits, integers(rows, 2), each, integers(rows))


def compile_everything(capability):
    """Returns a record of each compiled kernel.

    A kernel is *late* if the warm-up, a prefill and a decode, did not need it.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    from typica.kernels.cuda.backend import CudaKernels

    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    compiled = {}

    def compile_only(kernel, grid, *args, **options):
        binary = kernel.run(*args, grid=grid, warmup=True, **options)
        compiled.setdefault(binary, {"model": name, "late": late})

    def launcher(kernel, grid):
        return partial(compile_only, kernel, grid)

    triton.JITFunction.__getitem__ = launcher
    for name, model in MODELS.items():
        kernels = CudaKernels(torch.device("meta"), model.dtype, max_sequences=256)
        for step in WARM_UP_STEPS + LATER_STEPS:
            late = step in LATER_STEPS
            tokens, sequences, table_width = step
            run_model(kernels, model, tokens, sequences, table_width)
            if name in SAMPLED:
                run_sampler(kernels, model.vocab, sequences)
    cases = QUANTIZED | RARER if capability in (80, 90) else QUANTIZED
    for name in cases:
        case = cases[name]
        kernels = CudaKernels(torch.device("meta"), case.dtype)
        weight = quantized_like(case.form, case.outputs, case.inputs)
        for rows in WARM_UP_ROWS + LATER_ROWS:
            late = rows in LATER_ROWS
            run_quantized(kernels, case, weight, rows)
    return [{**origin, **resources(binary)} for binary, origin in compiled.items()]


def resources(binary):
    import triton

    files = binary.metadata_group
    cubin = next(path for name, path in files.items() if name.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    buffer_pattern = r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x128xbf16"
    buffers = re.findall(buffer_pattern, binary.asm["ttgir"])
    copy_pattern = r"cp\.async\.c[ag]\.shared\.global [^,]+, [^,]+, (\w+)"
    copy_sizes = {int(size, 0) for size in re.findall(copy_pattern, binary.asm["ptx"])}
    return {
        "kernel": binary.name,
        "shared": binary.metadata.shared,
        "registers": registers,
        "stack": stack,
        "key_buffers": min(map(int, buffers), default=0),
        "copy_sizes": sorted(copy_sizes),
        "fetched_ahead": binary.asm["ttgir"].count("local_alloc : ()"),
        "staged_operands": binary.asm["ttgir"].count("local_alloc %"),
    }


@pytest.fixture(scope="module", params=SHARED_KB, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def compiled(capability):
    environment = {
        **os.environ,
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, __file__, str(capability)]
    return json.loads(subprocess.check_output(command, env=environment))


def test_every_kernel_compiles(compiled):
    from typica.kernels import cuda

    paths = Path(cuda.__file__).parent.glob("*.py")
    sources = "".join(path.read_text() for path in paths)
    launched = set(re.findall(r"^ +(_\w+)\[.*\]\(", sources, re.MULTILINE))
    assert {record["kernel"] for record in compiled} == launched


def test_shared_memory_fits_the_card(compiled, capability):
    limit = SHARED_KB[capability] * 1024
    assert [record for record in compiled if record["shared"] > limit] == []


def test_attention_loads_the_next_keys_and_values_while_it_works(compiled):
    llama = [
        record
        for record in compiled
        if (record["model"], record["kernel"]) == ("Llama-3.1-8B", "_attend")
    ]
    assert [record["key_buffers"] >= 2 for record in llama] == [True, True]


def fused_products(compiled, *names):
    return [
        record
        for record in compiled
        if record["kernel"] == "_multiply" and record["model"] in names
    ]


@pytest.mark.parametrize(("name", "planes"), [("Q4_K", 1), ("Q6_K", 2), ("Q8_0", 1)])
def test_the_fused_product_fetches_its_planes_and_rows_ahead(compiled, name, planes):
    records = fused_products(compiled, name)
    assert [record["fetched_ahead"] for record in records] == [planes + 1] * 2
    # A tile of Q6_K's high plane has only 8 bytes for each thread.
    sizes = [8, 16] if name == "Q6_K" else [16]
    assert [record["copy_sizes"] for record in records] == [sizes] * 2


def test_the_fused_product_decodes_straight_into_registers(compiled):
    records = fused_products(compiled, *QUANTIZED, "Q2_K", "IQ4_XS", "FP8")
    assert {record["staged_operands"] for record in records} == {0}


def test_no_kernel_spills_more_than_a_few_registers(compiled):
    assert [record for record in compiled if record["stack"] > SPILLED_BYTES] == []


def test_other_batch_shapes_need_no_compiling(compiled):
    assert [record for record in compiled if record["late"]] == []


if __name__ == "__main__":
    json.dump(compile_everything(int(sys.argv[1])), sys.stdout)
