"""The embedding, the norms, the activations and the output layer."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.cuda.elementwise import soft_capped
from typica.kernels.operands import Activation, Linear, Norm

_COLUMNS = 1024  # of one row, for one program of an elementwise kernel
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def embed(table: Tensor, ids: Tensor, scale: float) -> Tensor:
    width = table.shape[1]
    out = table.new_empty((len(ids), width), dtype=torch.float32)
    _embed[len(ids), triton.cdiv(width, _COLUMNS)](
        table, ids, out, scale, width, _COLUMNS
    )
    return out


def add_and_norm(
    x: Tensor, norm: Norm, update: Tensor | None, dtype: torch.dtype
) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x, dtype=dtype)
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 256, 1), 16)
    _add_and_norm[(rows,)](
        x, update, norm.weight, norm.bias, out, norm.eps, width, padded, num_warps=warps
    )
    return out


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    rows, width = len(x), x.shape[1] // (2 if gated else 1)
    out = x.new_empty((rows, width))
    _activate[rows, triton.cdiv(width, _COLUMNS)](
        x, out, width, activation, gated, _COLUMNS
    )
    return out


def logits(x: Tensor, head: Linear, soft_cap: float, out: Tensor) -> None:
    """One tile shape serves every batch, so a row's logits do not depend on the other rows."""
    rows, (vocab, width) = len(x), head.weight.shape
    tile = {"ROWS": 64, "TOKENS": 128, "DEPTH": 128 // x.element_size()}
    # Row tiles vary fastest, so those that share a slice of the weight find it in L2.
    grid = (triton.cdiv(rows, tile["ROWS"]), triton.cdiv(vocab, tile["TOKENS"]))
    _logits[grid](
        x,
        head.weight,
        head.bias,
        out,
        soft_cap or None,
        rows,
        vocab,
        width,
        **tile,
        num_stages=4,
    )


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _embed(
    table: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    embedding = tl.load(
        table + tl.load(ids + row).to(tl.int64) * WIDTH + columns, inside
    )
    tl.store(out + row * WIDTH + columns, embedding.to(tl.float32) * scale, inside)


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside)
    x = tl.load(residual + row, inside, 0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + row, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # the compiler may have several threads read an element that one overwrites
        tl.store(residual + row, x, inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + columns, inside)
    tl.store(out + row, x, inside)


@triton.jit
def _activate(
    inputs: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    inputs += row * WIDTH * (2 if GATED else 1) + columns
    x = tl.load(inputs, inside).to(tl.float32)
    # Both are x times a sigmoid, since 1 + tanh(y) = 2 * sigmoid(2 * y).
    x *= tl.sigmoid(
        x if ACTIVATION == "silu" else (x + 0.044715 * x * x * x) * _GELU_SLOPE
    )
    if GATED:
        x *= tl.load(inputs + WIDTH, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, x, inside)


@triton.jit(do_not_specialize=["row_count"])
def _logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    soft_cap: tl.tensor,
    row_count: int,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        across, down = depth[None, :], depth[:, None]
        x = tl.load(
            hidden + rows * WIDTH + across, (rows < row_count) & (across < WIDTH), 0.0
        )
        w = tl.load(
            weight + tokens * WIDTH + down, (tokens < VOCAB) & (down < WIDTH), 0.0
        )
        total = tl.dot(x, w, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + tokens, tokens < VOCAB).to(tl.float32)
    if soft_cap is not None:
        total = soft_capped(total, soft_cap)
    tl.store(out + rows * VOCAB + tokens, total, (rows < row_count) & (tokens < VOCAB))
