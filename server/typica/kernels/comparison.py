"""Runs tuned primitives beside their plain torch forms, at start-up and in tests."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from typica.kernels.interface import Kernels
from typica.kernels.operands import (
    BLOCK_SIZE,
    Attention,
    Band,
    Batch,
    Embeddings,
    Linear,
    Norm,
    Penalties,
)
from typica.kernels.quantized import QuantizedWeight
from typica.kernels.reference import ReferenceKernels
from typica.kernels.weight import DenseWeight

# Two roundings to the type, on values of about 1.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Disagreement(Exception):
    """A tuned primitive gave another result than its plain form."""


def is_quantized(linear: Linear) -> bool:
    return any(isinstance(part, QuantizedWeight) for part in linear.parts)


class Comparison:
    """Compares tuned kernels with the reference.

    Each public method runs every variant of the primitive of its name on random inputs,
    and raises `Disagreement` if a result differs.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._tuned = kernels
        self._reference = ReferenceKernels(kernels.device, kernels.dtype)
        self._generator = torch.Generator().manual_seed(0)
        self.sampling_checks = (
            self.row_stats,
            self.penalise,
            self.keep_allowed,
            self.keep_between,
            self.keep_band,
            self.draw,
        )

    def random_linear(self, inputs: int, outputs: int) -> Linear:
        dtype = self._tuned.dtype
        weight = self._random(outputs, inputs) / math.sqrt(inputs)
        return Linear([DenseWeight(weight.to(dtype))], self._random(outputs).to(dtype))

    def embed(self, table: Embeddings, rows: int) -> None:
        ids = self._last_ids(table, rows)
        self._compare(lambda k: k.embed(table, ids, 1.5), 1e-6, equal_nan=True)

    def select(self, table: Tensor, rows: int) -> None:
        ids = self._last_ids(table, rows)
        self._compare(lambda k: k.select(table, ids), 0.0, equal_nan=True)

    def norm(self, rows: int, width: int, layer_norm: bool) -> None:
        x = self._random(rows, width) + 0.5
        update = self._random(rows, width).to(self._tuned.dtype)
        weight = self._random(width)
        bias = self._random(width) if layer_norm else None
        norm = Norm(weight, 1e-5, bias)

        def run(kernels: Kernels) -> Tensor:
            residual = x.clone()
            results = [
                kernels.norm(residual, norm, update),
                kernels.norm(residual, norm, x),
                residual,
                kernels.norm(x, norm),
                kernels.norm(update, norm),
            ]
            return torch.cat(results)

        self._compare(run)

    def linear(self, linear: Linear, rows: int) -> None:
        x = self._inputs_of(linear, rows)
        self._compare(
            lambda k: k.linear(x, k.pack(linear)),
            equal_nan=True,
            by_column=is_quantized(linear),
        )

    def logits(self, head: Linear, soft_cap: float, rows: int) -> None:
        x = self._inputs_of(head, rows)

        def run(kernels: Kernels) -> Tensor:
            out = self._random(rows, head.outputs)
            kernels.logits(x, kernels.pack(head), soft_cap, out)
            return out

        self._compare(run, TOLERANCE[torch.float32], equal_nan=True)

    def attention(self, attention: Attention, steps: Sequence[Sequence[int]]) -> None:
        """`steps` gives, for each step, the number of new tokens of each sequence."""
        lengths = [sum(counts) for counts in zip(*steps, strict=True)]
        attention = self._with_random_tables(attention, max(lengths))
        blocks = len(lengths) * math.ceil(max(lengths) / BLOCK_SIZE)
        shuffled_blocks = torch.randperm(blocks, generator=self._generator)
        tables = shuffled_blocks.view(len(lengths), -1).tolist()
        width = (attention.heads + 2 * attention.kv_heads) * attention.head_size
        dtype = self._tuned.dtype
        inputs = [self._random(sum(counts), width).to(dtype) for counts in steps]

        def run(kernels: Kernels) -> Tensor:
            [[cache]] = kernels.new_caches([[attention]], blocks)
            for part in cache:
                # What a block held before must not matter. This is NaN in any type.
                part.view(torch.int8).fill_(-1)
            results = []
            for qkv, batch in zip(inputs, self._batches(steps, tables), strict=True):
                results.append(kernels.attend(qkv.clone(), attention, cache, batch))
            return torch.cat(results)

        # The last bit of a key may decide its 8-bit code, whatever the type.
        self._compare(run, TOLERANCE[torch.bfloat16] if attention.int8_cache else None)

    def row_stats(self, rows: int, vocab_size: int) -> None:
        def run(kernels: Kernels, logits: Tensor) -> Tensor:
            quick = kernels.row_stats(logits)
            full = kernels.row_stats(logits, counts=True)
            return torch.stack([quick.peak, quick.log_total, quick.mean, *full])

        logits = self._logits(rows + 1, vocab_size)
        self._compare(partial(run, logits=logits[:-1]), 1e-4)
        # A prompt's scores start at any row, which may be aligned differently.
        self._compare(partial(run, logits=logits[1:]), 1e-4)

    def penalise(self, rows: int, vocab_size: int) -> None:
        ones = torch.ones(rows, device=self._tuned.device)
        tables = self._random(2, rows, vocab_size).mul(3).round().clamp(min=0)
        penalties = Penalties(
            rows=self._integers(range(rows, 0, -1)),
            slots=self._integers(range(rows)),
            since=ones * 2,
            repetition=ones * 1.3,
            frequency=ones * 0.25,
            presence=ones * -0.5,
            last_seen=tables[0].clone(),
            counts=tables[1].clone(),
        )
        logits = self._logits(rows + 1, vocab_size)
        self._compare_in_place(logits, lambda k, z: k.penalise(z, penalties), 1e-5)

    def keep_allowed(self, rows: int, vocab_size: int) -> None:
        allowed = (self._random(rows, math.ceil(vocab_size / 32)) * 1e8).int()
        logits = self._logits(rows, vocab_size)
        self._compare_in_place(logits, lambda k, z: k.keep_allowed(z, allowed))

    def keep_between(self, rows: int, vocab_size: int) -> None:
        ones = torch.ones(rows, device=self._tuned.device)
        logits = self._logits(rows, vocab_size)
        self._compare_in_place(logits, lambda k, z: k.keep_between(z, -ones, ones))

    def keep_band(self, rows: int, vocab_size: int) -> None:
        logits = self._logits(rows, vocab_size)
        stats = self._reference.row_stats(logits)
        ones = torch.ones_like(stats.peak)
        unscaled = (self._random(vocab_size) > 1).to(torch.uint8)

        def compare(band: Band) -> None:
            self._compare_in_place(logits, lambda k, z: k.keep_band(z, band))

        top_k = Band(stats.peak, ones * 7)
        compare(top_k)
        top_p = Band(stats.peak, ones * 0.7, stats.log_total)
        compare(self._clear_of_rounding(logits, top_p))
        typical = Band(stats.mean, ones * 0.4, stats.log_total, ones * 1.5, unscaled)
        typical = self._clear_of_rounding(logits, typical)
        compare(typical._replace(extra_from=stats.mean - 2, extra_below=stats.mean))

    def draw(self, rows: int, vocab_size: int) -> None:
        logits = self._logits(rows, vocab_size)
        keys = (self._random(rows, 2) * 1e8).int()
        temperature = torch.full((rows,), 1.5, device=self._tuned.device)

        def run(kernels: Kernels) -> Tensor:
            out = self._integers([0] * rows)
            kernels.draw(logits, keys, temperature, out)
            return out

        self._compare(run, 0.0)

    def _compare(
        self,
        run: Callable[[Kernels], Tensor],
        tolerance: float | None = None,
        *,
        equal_nan: bool = False,
        by_column: bool = False,
    ) -> None:
        """`equal_nan` is for real weights, whose NaN is no fault of the kernel.

        `by_column` is for a product that may round its operands. Its error then grows
        with an output's weights, even in a row in which their terms cancel.
        """
        if tolerance is None:
            tolerance = TOLERANCE[self._tuned.dtype]
        expected = run(self._reference).float()
        actual = run(self._tuned).float()
        if by_column:
            sizes = expected.nan_to_num(0, 0, 0).abs().amax(0).clamp(min=1)
            expected = expected / sizes
            actual = actual / sizes
        if not torch.allclose(actual, expected, tolerance, tolerance, equal_nan):
            wrong = ~torch.isclose(actual, expected, tolerance, tolerance, equal_nan)
            raise Disagreement(f"{actual[wrong]} in place of {expected[wrong]}")

    def _compare_in_place(
        self,
        logits: Tensor,
        apply: Callable[[Kernels, Tensor], None],
        tolerance: float = 0.0,
    ) -> None:
        def run(kernels: Kernels) -> Tensor:
            copy = logits.clone()
            apply(kernels, copy)
            return copy

        self._compare(run, tolerance)

    def _clear_of_rounding(self, logits: Tensor, band: Band) -> Band:
        """Returns the same band, with a target that no rounding of a sum can cross."""
        kept = logits.clone()
        self._reference.keep_band(kept, band)
        probabilities = logits.softmax(-1)
        mass = probabilities.where(kept.isfinite(), 0).sum(-1)
        lightest = probabilities.where(kept.isfinite(), 1).amin(-1)
        return band._replace(target=mass - lightest / 2)

    def _logits(self, rows: int, vocab_size: int) -> Tensor:
        logits = self._random(rows, vocab_size) * 3
        logits[:, 1::5] = -math.inf
        return logits

    def _last_ids(self, table: Embeddings, count: int) -> Tensor:
        tokens = table.outputs if isinstance(table, QuantizedWeight) else len(table)
        return self._integers([(-1 - 2 * index) % tokens for index in range(count)])

    def _inputs_of(self, linear: Linear, rows: int) -> Tensor:
        """Returns inputs that give outputs of about 1, whatever the weights."""
        first = linear.parts[0]
        sample = first.narrow("outputs", 0, min(64, first.outputs)).dense().float()
        gain = sample.norm(dim=1).mean().nan_to_num().clamp(min=1)
        return (self._random(rows, linear.inputs) / gain).to(self._tuned.dtype)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._tuned.device)

    def _integers(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._tuned.device)

    def _with_random_tables(self, attention: Attention, positions: int) -> Attention:
        attention = replace(attention, scale=attention.head_size**-0.5)
        if attention.rope_table is not None:
            angles = self._random(positions, attention.rope_table.shape[1] // 2)
            table = torch.cat([angles.cos(), angles.sin()], dim=1)
            attention = replace(attention, rope_table=table)
        if attention.query_norm is not None:
            query_norm = Norm(1 + self._random(attention.head_size) / 4, 1e-6)
            key_norm = Norm(1 + self._random(attention.head_size) / 4, 1e-6)
            attention = replace(attention, query_norm=query_norm, key_norm=key_norm)
        return attention

    def _batches(
        self, steps: Sequence[Sequence[int]], tables: list[list[int]]
    ) -> Iterator[Batch]:
        done = [0] * len(tables)
        for counts in steps:
            positions: list[int] = []
            slots: list[int] = []
            starts = [0]
            for sequence, count in enumerate(counts):
                for position in range(done[sequence], done[sequence] + count):
                    index, offset = divmod(position, BLOCK_SIZE)
                    positions.append(position)
                    slots.append(tables[sequence][index] * BLOCK_SIZE + offset)
                starts.append(len(positions))
                done[sequence] += count
            yield Batch(
                positions=self._integers(positions),
                slot_mapping=self._integers(slots),
                query_starts=self._integers(starts),
                block_tables=self._integers(tables),
                rope_rows=self._integers(positions[::-1]),
            )
