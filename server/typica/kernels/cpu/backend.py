"""The CPU kernels: each primitive becomes a job, run at once or gathered into a program."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from typica.kernels.cpu import program
from typica.kernels.cpu.attention import AttentionJob, tasks_per_head
from typica.kernels.cpu.buffers import Arena, Pool
from typica.kernels.cpu.layers import (
    GELU_TANH,
    NO_ACTIVATION,
    ROWS_PER_TASK,
    SILU,
    LinearJob,
    LookupJob,
    NormJob,
    NormWeights,
)
from typica.kernels.cpu.memory import Matrix
from typica.kernels.cpu.packing import PackedLinear, pack_linear
from typica.kernels.cpu.program import Operation
from typica.kernels.cpu.sampling import (
    AllowedJob,
    BandJob,
    BetweenJob,
    DrawJob,
    PenaltyJob,
    StatsJob,
)
from typica.kernels.cpu.tile import PANEL_WIDTH
from typica.kernels.operands import (
    BLOCK_SIZE,
    Attention,
    Band,
    Batch,
    KVCache,
    Linear,
    Norm,
    Penalties,
    RowStats,
)
from typica.kernels.reference import Kernels, Step

_ACTIVATIONS = {None: NO_ACTIVATION, "silu": SILU, "gelu_tanh": GELU_TANH}
# Two floats a token for the band search, up to a vocabulary of 8 million. Untouched pages cost nothing.
_SCRATCH_SIZE = 2**26


class CpuKernels(Kernels):
    """For float32 and bfloat16. With `quantize`, linear layers keep their weights in int8."""

    name = "cpu"
    replays = "programs"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantize: bool = False
    ) -> None:
        super().__init__(device, dtype)
        self._quantize = quantize
        self._threads = torch.get_num_threads()
        self._arena, self._pool = Arena(), Pool()
        self._scratch = torch.empty(self._threads * _SCRATCH_SIZE, dtype=torch.uint8)
        self._captured: list[bytes] | None = None

    def capture(self, step: Step) -> Step:
        entries: list[bytes] = []
        self._captured = entries
        try:
            step()
        finally:
            self._captured = None
        jobs = b"".join(entries)
        return lambda: self._run(jobs, self._threads)

    def pack(self, linear: Linear, *, is_head: bool = False) -> Linear:
        return pack_linear(linear, self._arena, self._quantize and not is_head)

    def new_caches(self, attentions: Sequence[Attention], blocks: int) -> list[KVCache]:
        """All layers of a block lie together, so its first use takes one new page and not dozens."""
        widths = [
            layer.kv_heads * BLOCK_SIZE * size
            for layer in attentions
            for size in (
                layer.head_size,
                math.ceil(layer.head_size / PANEL_WIDTH) * PANEL_WIDTH,
            )
        ]
        # An odd number of small pages apart, a head's blocks spread over all sets of the processor's cache.
        page = 4096 // self.dtype.itemsize
        memory = self._arena.zeros(
            (blocks, (math.ceil(sum(widths) / page) | 1) * page), self.dtype
        )
        parts = memory[:, : sum(widths)].split(widths, dim=1)
        return list(map(KVCache, parts[::2], parts[1::2]))

    def embed(self, table: Tensor, ids: Tensor, scale: float = 1.0) -> Tensor:
        return self._look_up(table, ids, scale, torch.float32)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._look_up(x, rows, 1.0, x.dtype)

    def norm(self, x: Tensor, norm: Norm, update: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        out = self._pool.empty(rows, width, self.dtype)
        job = NormJob(
            _matrix(x), _matrix(update), _norm_weights(norm), _matrix(out), rows
        )
        self._submit(Operation.NORM, _row_tasks(rows), job)
        return out

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        assert isinstance(linear, PackedLinear)
        out = self._pool.empty(
            x.shape[0],
            linear.outputs,
            self.dtype if linear.activation else torch.float32,
        )
        self.logits(x, linear, 0.0, out)
        return out

    def logits(self, x: Tensor, head: Linear, soft_cap: float, out: Tensor) -> None:
        assert isinstance(head, PackedLinear)
        panels = head.weight.shape[0]
        starts, places, amounts = head.remainders or (None, None, None)
        job = LinearJob(
            x=_matrix(x),
            panels=_address(head.weight),
            panel_size=head.weight.nbytes // panels,
            format=head.format,
            remainder_starts=_address(starts),
            remainder_places=_address(places),
            remainder_amounts=_address(amounts),
            scales=_address(head.scales),
            bias=_address(head.bias),
            activation=_ACTIVATIONS[head.activation],
            gated=head.gated,
            soft_cap=soft_cap,
            out=_matrix(out),
            rows=x.shape[0],
        )
        self._submit(Operation.LINEAR, panels, job)

    def attend(
        self, qkv: Tensor, attention: Attention, cache: KVCache, batch: Batch
    ) -> Tensor:
        tokens, sequences = qkv.shape[0], batch.block_tables.shape[0]
        group = attention.heads // attention.kv_heads
        queries = self._pool.empty(
            tokens * attention.heads, attention.head_size, self.dtype
        )
        out = self._pool.empty(
            tokens, attention.heads * attention.head_size, self.dtype
        )
        job = AttentionJob(
            qkv=_matrix(qkv),
            queries=_matrix(queries),
            out=_matrix(out),
            keys=_matrix(cache.keys),
            values=_matrix(cache.values),
            positions=_address(batch.positions),
            rope_rows=_address(batch.rope_rows),
            slot_mapping=_address(batch.slot_mapping),
            query_starts=_address(batch.query_starts),
            block_tables=_matrix(batch.block_tables),
            tokens=tokens,
            sequences=sequences,
            kv_heads=attention.kv_heads,
            group=group,
            scale=attention.scale,
            window=attention.window,
            soft_cap=attention.soft_cap,
            rope_table=_matrix(attention.rope_table),
            query_norm=_norm_weights(attention.query_norm),
            key_norm=_norm_weights(attention.key_norm),
        )
        self._submit(Operation.WRITE_CACHE, _row_tasks(tokens), job)
        self._submit(
            Operation.ATTEND,
            attention.kv_heads * tasks_per_head(tokens, sequences, group),
            job,
        )
        return out

    def row_stats(self, logits: Tensor, *, counts: bool = False) -> RowStats:
        rows = logits.shape[0]
        out = torch.empty(len(RowStats._fields), rows)
        self._submit(
            Operation.ROW_STATS, rows, StatsJob(_matrix(logits), _matrix(out), counts)
        )
        return RowStats(*out.unbind())

    def penalise(self, logits: Tensor, penalties: Penalties) -> None:
        job = PenaltyJob(_matrix(logits), *map(_address, penalties))
        self._submit(Operation.PENALISE, len(penalties.rows), job)

    def keep_allowed(self, logits: Tensor, allowed: Tensor) -> None:
        self._submit(
            Operation.KEEP_ALLOWED,
            logits.shape[0],
            AllowedJob(_matrix(logits), _matrix(allowed)),
        )

    def keep_between(self, logits: Tensor, low: Tensor, high: Tensor) -> None:
        job = BetweenJob(_matrix(logits), _address(low), _address(high))
        self._submit(Operation.KEEP_BETWEEN, logits.shape[0], job)

    def keep_band(self, logits: Tensor, band: Band) -> None:
        self._submit(
            Operation.KEEP_BAND,
            logits.shape[0],
            BandJob(_matrix(logits), *map(_address, band)),
        )

    def draw(
        self, logits: Tensor, keys: Tensor, temperature: Tensor, out: Tensor
    ) -> None:
        job = DrawJob(
            _matrix(logits), _address(keys), _address(temperature), _address(out)
        )
        self._submit(Operation.DRAW, logits.shape[0], job)

    def _look_up(
        self, table: Tensor, ids: Tensor, scale: float, dtype: torch.dtype
    ) -> Tensor:
        rows = ids.shape[0]
        out = self._pool.empty(rows, table.shape[1], dtype)
        job = LookupJob(_matrix(table), _address(ids), scale, _matrix(out), rows)
        self._submit(Operation.LOOKUP, _row_tasks(rows), job)
        return out

    def _submit(self, operation: Operation, tasks: int, job: tuple[Any, ...]) -> None:
        entry = program.encode(operation, tasks, job)
        if self._captured is None:
            self._run(entry, self._threads if tasks > 1 else 1)
        else:
            self._captured.append(entry)

    def _run(self, jobs: bytes, threads: int) -> None:
        program.run(jobs, threads, self._scratch.data_ptr(), _SCRATCH_SIZE)


def _row_tasks(rows: int) -> int:
    return math.ceil(rows / ROWS_PER_TASK)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _matrix(tensor: Tensor | None) -> Matrix:
    if tensor is None:
        return Matrix(0, 0, 0, 4)
    return Matrix(
        tensor.data_ptr(),
        tensor.shape[1],
        tensor.stride(0) * tensor.itemsize,
        tensor.itemsize,
    )


def _norm_weights(norm: Norm | None) -> NormWeights:
    return (
        NormWeights(0, 0, 0.0)
        if norm is None
        else NormWeights(_address(norm.weight), _address(norm.bias), norm.eps)
    )
