"""The CPU kernels. A primitive makes a job, which runs at once or joins a program."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from typica.kernels.cpu import program
from typica.kernels.cpu.attention import AttentionJob, tasks_per_head
from typica.kernels.cpu.band import BandJob
from typica.kernels.cpu.buffers import Arena, Pool
from typica.kernels.cpu.capture import Recording, recordable
from typica.kernels.cpu.jobs import (
    Epilogue,
    activations_job,
    address,
    linear_job,
    matrix,
    new_records,
    norm_weights,
    quantized_lookup_job,
)
from typica.kernels.cpu.layers import (
    ROWS_PER_TASK,
    LookupJob,
    NormJob,
)
from typica.kernels.cpu.packing import PackedLinear, PackedPart, pack_linear
from typica.kernels.cpu.product_check import check_product
from typica.kernels.cpu.program import Operation
from typica.kernels.cpu.quantized_panels import QuantizedPanels
from typica.kernels.cpu.sampling import (
    AllowedJob,
    BetweenJob,
    DrawJob,
    PenaltyJob,
    StatsJob,
)
from typica.kernels.cpu.tile import PANEL_WIDTH
from typica.kernels.int8_cache import head_bytes
from typica.kernels.interface import Kernels, Step
from typica.kernels.operands import (
    Attention,
    Band,
    Batch,
    Embeddings,
    KVCache,
    Linear,
    Norm,
    Penalties,
    RowStats,
)
from typica.kernels.quantized import QuantizedFormat, QuantizedWeight

_PAGE_BYTES = 4096
# Each thread's scratch memory has two floats a token for the band search, up to a
# vocabulary of 8 million. Pages that are never touched cost nothing.
_SCRATCH_BYTES = 2**26


class CpuKernels(Kernels):
    """The primitives in Numba, for float32 and bfloat16."""

    name = "cpu"
    replays = "programs"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, rounds_activations: bool = False
    ) -> None:
        """Quantized layers are much quicker if they may round their inputs to int8."""
        super().__init__(device, dtype)
        self.recording: Recording | None = None
        self._rounds_activations = rounds_activations
        self._checked: set[QuantizedFormat] = set()
        self._threads = torch.get_num_threads()
        self._arena = Arena()
        self._pool = Pool()
        self._scratch = torch.empty(self._threads * _SCRATCH_BYTES, dtype=torch.uint8)

    def capture(self, step: Step) -> Step:
        recording = Recording()
        self.recording = recording
        try:
            with recording:
                step()
        finally:
            self.recording = None
        return partial(self._run, b"".join(recording.entries), self._threads)

    def pack(self, linear: Linear) -> Linear:
        for part in linear.parts:
            if isinstance(part, QuantizedWeight) and part.format not in self._checked:
                self._checked.add(part.format)
                check_product(self, part)
        return pack_linear(linear, self._arena, self._rounds_activations)

    def new_caches(
        self, groups: Sequence[Sequence[Attention]], blocks: int
    ) -> list[list[KVCache]]:
        # All layers of a block lie together, so its first use takes one new large
        # page and not dozens.
        group_sizes = [_cache_sizes(group, self.dtype) for group in groups]
        pages = math.ceil(max(map(sum, group_sizes)) / _PAGE_BYTES)
        # An odd stride spreads a head's blocks over all sets of the processor's cache.
        odd_pages = pages | 1
        memory = self._arena.zeros((blocks, odd_pages * _PAGE_BYTES), torch.int8)
        caches = []
        for group, sizes in zip(groups, group_sizes, strict=True):
            parts = memory[:, : sum(sizes)].split(sizes, dim=1)
            caches.append(list(map(self._as_cache, group, parts[::2], parts[1::2])))
        return caches

    def _as_cache(self, layer: Attention, keys: Tensor, values: Tensor) -> KVCache:
        dtype = torch.int8 if layer.int8_cache else self.dtype
        return KVCache(keys.view(dtype), values.view(dtype))

    @recordable
    def embed(self, table: Embeddings, ids: Tensor, scale: float = 1.0) -> Tensor:
        if isinstance(table, Tensor):
            return self._look_up(table, ids, scale, torch.float32)
        rows = ids.shape[0]
        out = self._pool.empty(rows, table.inputs, torch.float32)
        job = quantized_lookup_job(table, ids, scale, out)
        self._submit(Operation.QUANTIZED_LOOKUP, rows, job)
        return out

    @recordable
    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._look_up(x, rows, 1.0, x.dtype)

    @recordable
    def norm(self, x: Tensor, norm: Norm, update: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        out = self._pool.empty(rows, width, self.dtype)
        weights = norm_weights(norm)
        job = NormJob(matrix(x), matrix(update), weights, matrix(out), rows)
        self._submit(Operation.NORM, _row_tasks(rows), job)
        return out

    @recordable
    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        assert isinstance(linear, PackedLinear)
        dtype = self.dtype if linear.activation else torch.float32
        out = self._pool.empty(x.shape[0], linear.width, dtype)
        if linear.gated and len(linear.packed_parts) == 2:
            gate, up = linear.packed_parts
            gates = self._pool.empty(x.shape[0], linear.width, torch.float32)
            self._multiply(x, [gate], Epilogue(matrix(gates), linear.activation))
            self._multiply(x, [up], Epilogue(matrix(out), gates=matrix(gates)))
        else:
            epilogue = Epilogue(matrix(out), linear.activation)
            self._multiply(x, linear.packed_parts, epilogue)
        return out

    @recordable
    def logits(self, x: Tensor, head: Linear, soft_cap: float, out: Tensor) -> None:
        assert isinstance(head, PackedLinear)
        epilogue = Epilogue(matrix(out), soft_cap=soft_cap)
        self._multiply(x, head.packed_parts, epilogue, is_head=True)

    @recordable
    def attend(
        self, qkv: Tensor, attention: Attention, cache: KVCache, batch: Batch
    ) -> Tensor:
        tokens = qkv.shape[0]
        sequences = batch.block_tables.shape[0]
        heads = attention.heads
        group = heads // attention.kv_heads
        queries = self._pool.empty(tokens * heads, attention.head_size, self.dtype)
        out = self._pool.empty(tokens, heads * attention.head_size, self.dtype)
        job = AttentionJob(
            qkv=matrix(qkv),
            queries=matrix(queries),
            out=matrix(out),
            keys=matrix(cache.keys),
            values=matrix(cache.values),
            positions=address(batch.positions),
            rope_rows=address(batch.rope_rows),
            slot_mapping=address(batch.slot_mapping),
            query_starts=address(batch.query_starts),
            block_tables=matrix(batch.block_tables),
            tokens=tokens,
            sequences=sequences,
            kv_heads=attention.kv_heads,
            group=group,
            scale=attention.scale,
            window=attention.window,
            soft_cap=attention.soft_cap,
            rope_table=matrix(attention.rope_table),
            query_norm=norm_weights(attention.query_norm),
            key_norm=norm_weights(attention.key_norm),
            int8_cache=attention.int8_cache,
            hadamard_size=attention.hadamard_size,
        )
        self._submit(Operation.WRITE_CACHE, _row_tasks(tokens), job)
        tasks = attention.kv_heads * tasks_per_head(tokens, sequences, group)
        self._submit(Operation.ATTEND, tasks, job)
        return out

    def row_stats(self, logits: Tensor, *, counts: bool = False) -> RowStats:
        rows = logits.shape[0]
        out = torch.empty(len(RowStats._fields), rows)
        job = StatsJob(matrix(logits), matrix(out), counts)
        self._submit(Operation.ROW_STATS, rows, job)
        return RowStats(*out.unbind())

    def penalise(self, logits: Tensor, penalties: Penalties) -> None:
        job = PenaltyJob(matrix(logits), *map(address, penalties))
        self._submit(Operation.PENALISE, len(penalties.rows), job)

    def keep_allowed(self, logits: Tensor, allowed: Tensor) -> None:
        job = AllowedJob(matrix(logits), matrix(allowed))
        self._submit(Operation.KEEP_ALLOWED, logits.shape[0], job)

    def keep_between(self, logits: Tensor, low: Tensor, high: Tensor) -> None:
        job = BetweenJob(matrix(logits), address(low), address(high))
        self._submit(Operation.KEEP_BETWEEN, logits.shape[0], job)

    def keep_band(self, logits: Tensor, band: Band) -> None:
        job = BandJob(matrix(logits), *map(address, band))
        self._submit(Operation.KEEP_BAND, logits.shape[0], job)

    def draw(
        self, logits: Tensor, keys: Tensor, temperature: Tensor, out: Tensor
    ) -> None:
        job = DrawJob(matrix(logits), *map(address, (keys, temperature, out)))
        self._submit(Operation.DRAW, logits.shape[0], job)

    def _look_up(
        self, table: Tensor, ids: Tensor, scale: float, dtype: torch.dtype
    ) -> Tensor:
        rows = ids.shape[0]
        out = self._pool.empty(rows, table.shape[1], dtype)
        job = LookupJob(matrix(table), address(ids), scale, matrix(out), rows)
        self._submit(Operation.LOOKUP, _row_tasks(rows), job)
        return out

    def _multiply(
        self,
        x: Tensor,
        parts: Sequence[PackedPart],
        epilogue: Epilogue,
        *,
        is_head: bool = False,
    ) -> None:
        """Writes the parts' results side by side."""
        for part in parts:
            records = None
            if isinstance(part.panels, QuantizedPanels):
                records = new_records(self._pool, x, part.panels, is_head=is_head)
                preparation = activations_job(x, part.panels, records)
                self._submit(Operation.ACTIVATIONS, _row_tasks(x.shape[0]), preparation)
            job = linear_job(x, part, records, epilogue)
            self._submit(Operation.LINEAR, part.panels.bits.shape[0], job)
            if part is not parts[-1]:
                epilogue = epilogue.after(part.width)

    def _submit(self, operation: Operation, tasks: int, job: tuple[Any, ...]) -> None:
        entry = program.encode(operation, tasks, job)
        if self.recording is None:
            self._run(entry, self._threads if tasks > 1 else 1)
        else:
            self.recording.entries.append(entry)

    def _run(self, jobs: bytes, threads: int) -> None:
        program.run(jobs, threads, self._scratch.data_ptr(), _SCRATCH_BYTES)


def _cache_sizes(layers: Sequence[Attention], dtype: torch.dtype) -> list[int]:
    """Returns how many bytes a block holds for each layer's keys, and its values."""
    sizes = []
    for layer in layers:
        whole_panels = math.ceil(layer.head_size / PANEL_WIDTH) * PANEL_WIDTH
        for channels in (layer.head_size, whole_panels):
            sizes.append(layer.kv_heads * head_bytes(layer, channels, dtype))
    return sizes


def _row_tasks(rows: int) -> int:
    return math.ceil(rows / ROWS_PER_TASK)
