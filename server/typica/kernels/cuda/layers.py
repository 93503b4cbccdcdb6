"""The embedding lookup, the norms, the activations and the output layer."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.cuda.elementwise import soft_capped
from typica.kernels.operands import Activation, Norm

_COLUMNS_PER_PROGRAM = 1024
_NORM_COLUMNS_PER_WARP = 256
_MOST_NORM_WARPS = 16

# One tile shape serves every batch, so a row's logits do not depend on the other rows.
_LOGITS_ROWS = 64
_LOGITS_TOKENS = 128
_LOGITS_DEPTH_BYTES = 128

_GELU_CUBIC = tl.constexpr(0.044715)
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def embed(table: Tensor, ids: Tensor, scale: float) -> Tensor:
    """Returns the rows `ids` of `table`, scaled, in float32."""
    rows = len(ids)
    width = table.shape[1]
    out = table.new_empty((rows, width), dtype=torch.float32)
    grid = (rows, triton.cdiv(width, _COLUMNS_PER_PROGRAM))
    _embed[grid](table, ids, out, scale, width, _COLUMNS_PER_PROGRAM)
    return out


def add_and_norm(
    x: Tensor, norm: Norm, update: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Adds `update` to `x` in place, and returns the norm of the sum in `dtype`."""
    rows, width = x.shape
    out = torch.empty_like(x, dtype=dtype)
    padded_width = triton.next_power_of_2(width)
    warps = min(max(padded_width // _NORM_COLUMNS_PER_WARP, 1), _MOST_NORM_WARPS)
    _add_and_norm[(rows,)](
        x,
        update,
        norm.weight,
        norm.bias,
        out,
        norm.eps,
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        num_warps=warps,
    )
    return out


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """Applies an activation. If gated, a row's first half then multiplies the rest."""
    rows, input_width = x.shape
    width = input_width // 2 if gated else input_width
    out = x.new_empty((rows, width))
    grid = (rows, triton.cdiv(width, _COLUMNS_PER_PROGRAM))
    _activate[grid](x, out, width, activation, gated, _COLUMNS_PER_PROGRAM)
    return out


def logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, soft_cap: float, out: Tensor
) -> None:
    """Writes a dense output layer to `out`, with no rounding below float32."""
    rows = len(x)
    vocab, width = weight.shape
    # Row tiles vary fastest, so those that share a slice of the weight find it in L2.
    grid = (triton.cdiv(rows, _LOGITS_ROWS), triton.cdiv(vocab, _LOGITS_TOKENS))
    _logits[grid](
        x,
        weight,
        bias,
        out,
        soft_cap or None,
        rows,
        OUT_STRIDE=out.stride(0),
        VOCAB=vocab,
        WIDTH=width,
        ROWS=_LOGITS_ROWS,
        TOKENS=_LOGITS_TOKENS,
        DEPTH=_LOGITS_DEPTH_BYTES // x.element_size(),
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
    mask = columns < WIDTH
    table_row = tl.load(ids + row).to(tl.int64)
    embedding = tl.load(table + table_row * WIDTH + columns, mask)
    tl.store(out + row * WIDTH + columns, embedding.to(tl.float32) * scale, mask)


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Takes the RMS norm of one row, or its layer norm if there is a bias."""
    columns = tl.arange(0, PADDED_WIDTH)
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, mask)
    x = tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, mask, other=0.0).to(tl.float32)
        # The compiler may have several threads read an element that one overwrites.
        tl.debug_barrier()
        tl.store(residual + offsets, x, mask)
    if bias is not None:
        mean = tl.sum(x) / WIDTH
        x = tl.where(mask, x - mean, 0.0)
    inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    x *= inverse_rms * gain
    if bias is not None:
        x += tl.load(bias + columns, mask)
    tl.store(out + offsets, x, mask)


@triton.jit
def _activate(
    inputs: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    INPUT_WIDTH: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = columns < WIDTH
    source = inputs + (row * INPUT_WIDTH + columns)
    x = tl.load(source, mask).to(tl.float32)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    else:
        # GELU's tanh is a sigmoid too, since 1 + tanh(y) = 2 * sigmoid(2 * y).
        cubic = x + _GELU_CUBIC * x * x * x
        x *= tl.sigmoid(cubic * _GELU_SLOPE)
    if GATED:
        x *= tl.load(source + WIDTH, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, x, mask)


@triton.jit(do_not_specialize=["row_count"])
def _logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    soft_cap: tl.tensor,
    row_count: int,
    OUT_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Computes one `[ROWS, TOKENS]` tile of `hidden @ weight.T + bias`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    row_mask = rows < row_count
    token_mask = tokens < VOCAB
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        dims = start + tl.arange(0, DEPTH)
        x_dims = dims[None, :]
        w_dims = dims[:, None]
        x_mask = row_mask & (x_dims < WIDTH)  # [ROWS, DEPTH]
        w_mask = token_mask & (w_dims < WIDTH)  # [DEPTH, TOKENS]
        x = tl.load(hidden + rows * WIDTH + x_dims, x_mask, other=0.0)
        w = tl.load(weight + tokens * WIDTH + w_dims, w_mask, other=0.0)
        total = tl.dot(x, w, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + tokens, token_mask).to(tl.float32)
    if soft_cap is not None:
        total = soft_capped(total, soft_cap)
    tl.store(out + rows * OUT_STRIDE + tokens, total, row_mask & token_mask)
