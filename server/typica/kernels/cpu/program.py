"""Runs a list of jobs on all cores in one call: what a CUDA graph is to the GPU.

A job is a NamedTuple of numbers and addresses, split into tasks. Each thread works through its own
share of the tasks and then takes from the others', so a thread that the system has paused holds up
one task at most. A job starts when every task of the one before is done.
"""

import hashlib
import struct
from collections.abc import Iterator
from enum import IntEnum, auto
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from typica.jit import cached_cfunc, cached_njit
from typica.kernels.cpu import attention, layers, sampling
from typica.kernels.cpu.memory import I64, pointer
from typica.kernels.cpu.vector import lowered
from typica.kernels.operands import BLOCK_SIZE, NO_TOKEN

_ENTRY_SIZE = 512  # bytes for a job's operation, task count and fields
_LINE = 64  # counters have a cache line each
_SPINS_BEFORE_YIELD = 20_000
_HOST_FILES = {
    "backend.py",
    "buffers.py",
    "capture.py",
    "packing.py",
}  # the worker calls none of them

_yield_core = types.ExternalFunction("sched_yield", types.int32())
# Numba optimises all that a function calls over again, so each level of calls here would add ten seconds.
_pasted = numba.njit(inline="always")


class Operation(IntEnum):
    LOOKUP = auto()
    NORM = auto()
    LINEAR = auto()
    WRITE_CACHE = auto()
    ATTEND = auto()
    ROW_STATS = auto()
    PENALISE = auto()
    KEEP_ALLOWED = auto()
    KEEP_BETWEEN = auto()
    KEEP_BAND = auto()
    DRAW = auto()


@_pasted
def _run_task(operation: int, job: int, task: int, scratch: int) -> None:
    if operation == Operation.LINEAR:
        layers.apply_panel(_read(layers.LinearJob, job), task, scratch)
    elif operation == Operation.LOOKUP:
        layers.look_up(_read(layers.LookupJob, job), task)
    elif operation == Operation.NORM:
        layers.add_and_normalise(_read(layers.NormJob, job), task)
    elif operation == Operation.WRITE_CACHE:
        attention.write_cache(_read(attention.AttentionJob, job), task, scratch)
    elif operation == Operation.ATTEND:
        attention.attend(_read(attention.AttentionJob, job), task, scratch)
    elif operation == Operation.ROW_STATS:
        sampling.row_stats(_read(sampling.StatsJob, job), task)
    elif operation == Operation.PENALISE:
        sampling.penalise(_read(sampling.PenaltyJob, job), task)
    elif operation == Operation.KEEP_ALLOWED:
        sampling.keep_allowed(_read(sampling.AllowedJob, job), task)
    elif operation == Operation.KEEP_BETWEEN:
        sampling.keep_between(_read(sampling.BetweenJob, job), task)
    elif operation == Operation.KEEP_BAND:
        sampling.keep_band(_read(sampling.BandJob, job), task, scratch)
    else:
        sampling.draw(_read(sampling.DrawJob, job), task)


def encode(operation: Operation, tasks: int, job: tuple[Any, ...]) -> bytes:
    """A job's entry in a program. A program is its entries, joined."""
    fields: list[float] = []
    for field in job:
        fields += field if isinstance(field, tuple) else (field,)
    return _layout(type(job)).pack(operation, tasks, *fields).ljust(_ENTRY_SIZE)


@cache
def _layout(job: type) -> struct.Struct:
    def codes(kind: type) -> Iterator[str]:
        for field in kind.__annotations__.values():
            yield from {int: "q", float: "d"}.get(field) or codes(field)

    return struct.Struct("qq" + "".join(codes(job)))


def _numba_type(kind: type) -> types.Type:
    if kind in (int, float):
        return numba.typeof(kind())
    return types.BaseTuple.from_types(
        [_numba_type(field) for field in kind.__annotations__.values()], kind
    )


@intrinsic
def _read(typing: Any, job: Any, address: Any) -> Any:
    def generate(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any
    ) -> ir.Value:
        return builder.load(
            pointer(
                builder, arguments[1], context.get_value_type(signature.return_type)
            )
        )

    return _numba_type(job.instance_class)(job, types.int64), generate


@intrinsic
def _peek(_: Any, address: Any) -> Any:
    return lowered(
        types.int64,
        [types.int64],
        lambda b, at: b.load_atomic(pointer(b, at, I64), "acquire", 8),
    )


@intrinsic
def _fetch_add(_: Any, address: Any, amount: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
        return builder.atomic_rmw(
            "add", pointer(builder, address, I64), amount, "acq_rel"
        )

    return lowered(types.int64, [types.int64] * 2, emit)


@_pasted
def _work_on(
    entry: int, counters: int, thread: int, threads: int, scratch: int
) -> None:
    operation, tasks, done = _peek(entry), _peek(entry + 8), counters + threads * _LINE
    for turn in range(threads):
        if _peek(done) == tasks:
            return
        owner = (thread + turn) % threads
        start, end = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
        taken, finished = counters + owner * _LINE, 0
        while start + _peek(taken) < end:
            task = start + _fetch_add(taken, 1)
            if task >= end:
                break
            _run_task(operation, entry + 16, task, scratch)
            finished += 1
        if finished:
            _fetch_add(done, finished)
    spins = 0
    while _peek(done) < tasks:
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            _yield_core()


def _compile_worker(sources: str) -> Any:
    # Numba's cache notices a change to this file or to a closure variable, but none to the files that
    # hold what this calls. So their digest is a closure variable.
    @cached_cfunc(types.int64(*[types.int64] * 6), error_model="numpy")
    def work(
        program: int, jobs: int, counters: int, thread: int, threads: int, scratch: int
    ) -> int:
        for job in range(jobs):
            _work_on(
                program + job * _ENTRY_SIZE,
                counters + job * (threads + 1) * _LINE,
                thread,
                threads,
                scratch,
            )
        return len(sources)

    return work


@intrinsic
def _call(_: Any, function: Any, arguments: Any) -> Any:
    def emit(
        builder: ir.IRBuilder, function: ir.Value, arguments: ir.Value
    ) -> ir.Value:
        values = cgutils.unpack_tuple(builder, arguments)
        return builder.call(
            pointer(builder, function, ir.FunctionType(I64, [I64] * len(values))),
            values,
        )

    return lowered(types.int64, [types.int64, arguments], emit)


@cached_njit(parallel=True, nogil=True)
def _run(
    worker: int, program: bytes, threads: int, scratch: int, scratch_size: int
) -> int:
    entries = np.frombuffer(program, np.uint8)
    jobs = len(entries) // _ENTRY_SIZE
    counters = np.empty((jobs * (threads + 1) + 1, _LINE // 8), np.int64)
    for line in range(len(counters)):
        counters[line, 0] = 0
    at, counters_at = np.int64(entries.ctypes.data), np.int64(counters.ctypes.data)
    if threads == 1:
        _call(worker, (at, jobs, counters_at, np.int64(0), threads, scratch))
    else:
        for index in numba.prange(threads):
            thread = np.int64(index)
            _call(
                worker,
                (
                    at,
                    jobs,
                    counters_at,
                    thread,
                    threads,
                    scratch + thread * scratch_size,
                ),
            )
    return counters[0, 0]  # keeps the counters alive until here


@cache
def _worker() -> Any:
    folder = Path(__file__).parent
    sources = [
        path for path in sorted(folder.glob("*.py")) if path.name not in _HOST_FILES
    ]
    digest = hashlib.sha256(repr((BLOCK_SIZE, NO_TOKEN)).encode())
    for path in [*sources, folder.parent / "noise.py"]:
        digest.update(path.read_bytes())
    return _compile_worker(digest.hexdigest())


def run(program: bytes, threads: int, scratch: int, scratch_size: int) -> None:
    """Each thread has `scratch_size` bytes to itself, from `scratch` on."""
    _run(_worker().address, program, threads, scratch, scratch_size)
