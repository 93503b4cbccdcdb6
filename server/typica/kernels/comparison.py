"""Runs tuned primitives beside their plain torch forms, at start-up and in the tests."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from typica.kernels.operands import (
    BLOCK_SIZE,
    Attention,
    Band,
    Batch,
    Linear,
    Norm,
    Penalties,
)
from typica.kernels.reference import Kernels

# Two roundings to the type, on values of about 1.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Disagreement(Exception):
    """A tuned primitive gave another result than its plain form."""


class Comparison:
    """Each method runs one primitive on random inputs, in every variant, and may raise `Disagreement`."""

    def __init__(self, kernels: Kernels) -> None:
        self._tuned = kernels
        self._reference = Kernels(kernels.device, kernels.dtype)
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
        return Linear(weight.to(dtype), self._random(outputs).to(dtype))

    def embed(self, table: Tensor, rows: int) -> None:
        ids = self._last_ids(table, rows)
        self._compare(
            lambda kernels: kernels.embed(table, ids, 1.5), 1e-6, equal_nan=True
        )

    def select(self, table: Tensor, rows: int) -> None:
        ids = self._last_ids(table, rows)
        self._compare(lambda kernels: kernels.select(table, ids), 0.0, equal_nan=True)

    def norm(self, rows: int, width: int, layer_norm: bool) -> None:
        x = self._random(rows, width) + 0.5
        update = self._random(rows, width).to(self._tuned.dtype)
        norm = Norm(
            self._random(width), 1e-5, self._random(width) if layer_norm else None
        )

        def run(kernels: Kernels) -> Tensor:
            residual = x.clone()
            updated = [
                kernels.norm(residual, norm, update),
                kernels.norm(residual, norm, x),
            ]
            return torch.cat(
                [*updated, residual, kernels.norm(x, norm), kernels.norm(update, norm)]
            )

        self._compare(run)

    def linear(self, linear: Linear, rows: int) -> None:
        x = self._inputs_of(linear, rows)
        self._compare(
            lambda kernels: kernels.linear(x, kernels.pack(linear)), equal_nan=True
        )

    def logits(self, head: Linear, soft_cap: float, rows: int) -> None:
        x = self._inputs_of(head, rows)

        def run(kernels: Kernels) -> Tensor:
            out = self._random(rows, len(head.weight))
            kernels.logits(x, kernels.pack(head), soft_cap, out)
            return out

        self._compare(run, TOLERANCE[torch.float32], equal_nan=True)

    def attention(self, attention: Attention, steps: Sequence[Sequence[int]]) -> None:
        """`steps` gives, for each step, the number of new tokens of each sequence."""
        lengths = [sum(counts) for counts in zip(*steps, strict=True)]
        attention = self._with_random_tables(attention, max(lengths))
        shape = (len(lengths), math.ceil(max(lengths) / BLOCK_SIZE))
        tables = (
            torch.randperm(math.prod(shape), generator=self._generator)
            .view(shape)
            .tolist()
        )
        width = (attention.heads + 2 * attention.kv_heads) * attention.head_size
        inputs = [
            self._random(sum(counts), width).to(self._tuned.dtype) for counts in steps
        ]

        def run(kernels: Kernels) -> Tensor:
            (cache,) = kernels.new_caches([attention], math.prod(shape))
            for part in cache:
                part.fill_(math.nan)  # what a block held before must not matter
            return torch.cat(
                [
                    kernels.attend(qkv.clone(), attention, cache, batch)
                    for qkv, batch in zip(
                        inputs, self._batches(steps, tables), strict=True
                    )
                ]
            )

        self._compare(run)

    def row_stats(self, rows: int, vocab_size: int) -> None:
        def run(kernels: Kernels, logits: Tensor) -> Tensor:
            plain = kernels.row_stats(logits)
            return torch.stack(
                [
                    plain.peak,
                    plain.log_total,
                    plain.mean,
                    *kernels.row_stats(logits, counts=True),
                ]
            )

        logits = self._logits(rows + 1, vocab_size)
        self._compare(lambda kernels: run(kernels, logits[:-1]), 1e-4)
        # A prompt's scores start at any row, which may be aligned differently.
        self._compare(lambda kernels: run(kernels, logits[1:]), 1e-4)

    def penalise(self, rows: int, vocab_size: int) -> None:
        ones = torch.ones(rows, device=self._tuned.device)
        last_seen, counts = (
            self._random(2, rows, vocab_size).mul(3).round().clamp(min=0)
        )
        penalties = Penalties(
            rows=self._integers(range(rows, 0, -1)),
            slots=self._integers(range(rows)),
            since=ones * 2,
            repetition=ones * 1.3,
            frequency=ones * 0.25,
            presence=ones * -0.5,
            last_seen=last_seen.clone(),
            counts=counts.clone(),
        )
        logits = self._logits(rows + 1, vocab_size)
        self._compare_in_place(
            logits, lambda kernels, z: kernels.penalise(z, penalties), 1e-5
        )

    def keep_allowed(self, rows: int, vocab_size: int) -> None:
        allowed = (self._random(rows, math.ceil(vocab_size / 32)) * 1e8).int()
        self._compare_in_place(
            self._logits(rows, vocab_size),
            lambda kernels, z: kernels.keep_allowed(z, allowed),
        )

    def keep_between(self, rows: int, vocab_size: int) -> None:
        ones = torch.ones(rows, device=self._tuned.device)
        logits = self._logits(rows, vocab_size)
        self._compare_in_place(
            logits, lambda kernels, z: kernels.keep_between(z, -ones, ones)
        )

    def keep_band(self, rows: int, vocab_size: int) -> None:
        logits = self._logits(rows, vocab_size)
        stats = self._reference.row_stats(logits)
        ones = torch.ones_like(stats.peak)
        unscaled = (self._random(vocab_size) > 1).to(torch.uint8)

        def compare(band: Band) -> None:
            self._compare_in_place(
                logits, lambda kernels, z: kernels.keep_band(z, band)
            )

        compare(Band(stats.peak, ones * 7))
        compare(
            self._clear_of_rounding(
                logits, Band(stats.peak, ones * 0.7, stats.log_total)
            )
        )
        typical = Band(stats.mean, ones * 0.4, stats.log_total, ones * 1.5, unscaled)
        compare(
            self._clear_of_rounding(logits, typical)._replace(
                extra_from=stats.mean - 2, extra_below=stats.mean
            )
        )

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
    ) -> None:
        """`equal_nan` is for a checkpoint's own weights, whose NaN is no fault of the kernel."""
        if tolerance is None:
            tolerance = TOLERANCE[self._tuned.dtype]
        expected = run(self._reference).float()
        actual = run(self._tuned).float()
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
        """The same band, with a target far enough from its edges that the order of a sum cannot matter."""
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

    def _last_ids(self, table: Tensor, count: int) -> Tensor:
        return self._integers([(-1 - 2 * index) % len(table) for index in range(count)])

    def _inputs_of(self, linear: Linear, rows: int) -> Tensor:
        """Scaled so that the outputs are about 1, whatever the weights."""
        gain = linear.weight[:64].float().norm(dim=1).mean().nan_to_num().clamp(min=1)
        return (self._random(rows, linear.weight.shape[1]) / gain).to(self._tuned.dtype)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._tuned.device)

    def _integers(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._tuned.device)

    def _with_random_tables(self, attention: Attention, positions: int) -> Attention:
        attention = replace(attention, scale=attention.head_size**-0.5)
        if attention.rope_table is not None:
            angles = self._random(positions, attention.rope_table.shape[1] // 2)
            attention = replace(
                attention, rope_table=torch.cat([angles.cos(), angles.sin()], dim=1)
            )
        if attention.query_norm is not None:
            query_norm, key_norm = (
                Norm(1 + self._random(attention.head_size) / 4, 1e-6) for _ in range(2)
            )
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
                new = range(done[sequence], done[sequence] + count)
                positions += new
                slots += [
                    tables[sequence][p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
                    for p in new
                ]
                starts.append(len(positions))
                done[sequence] += count
            yield Batch(
                token_ids=self._integers(positions),
                positions=self._integers(positions),
                slot_mapping=self._integers(slots),
                query_starts=self._integers(starts),
                block_tables=self._integers(tables),
                rope_rows=self._integers(positions[::-1]),
            )
