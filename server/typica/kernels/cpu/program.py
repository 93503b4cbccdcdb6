"""Runs a list of jobs on all cores in one call, as a CUDA graph does on a GPU.

A *job* is one call of a kernel. Its operands are a NamedTuple of numbers and addresses,
and its work is split into numbered *tasks*. A *program* is a list of encoded jobs, each
of which starts when every task of the one before is done.

The threads share a job by work stealing. Each goes through its own share of the tasks
and then takes from the others', so a thread that the system has paused holds up only
the few that it has taken.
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
from numba.extending import intrinsic

from typica.jit import cached_cfunc, cached_njit
from typica.kernels.cpu import (
    activations,
    attention,
    band,
    cache_write,
    layers,
    quantized_lookup,
    sampling,
)
from typica.kernels.cpu.memory import CACHE_LINE, I64, call_address, pointer
from typica.kernels.cpu.vector import ceil_div, lowered
from typica.kernels.operands import BLOCK_SIZE, NO_TOKEN

# A job's entry in a program holds its operation, its number of tasks and its fields.
# Each is an int64 or a float64, and these sizes and offsets are in bytes.
_FIELD_SIZE = 8
_TASKS_OFFSET = _FIELD_SIZE
_FIELDS_OFFSET = 2 * _FIELD_SIZE
_ENTRY_SIZE = 512
_STRUCT_CODES = {int: "q", float: "d"}

_MOST_TASKS_AT_ONCE = 8
_SPINS_BEFORE_YIELD = 20_000
# The worker calls nothing in these files, so a change to them needs no recompile.
_HOST_FILES = {
    "backend.py",
    "buffers.py",
    "capture.py",
    "dense_panels.py",
    "jobs.py",
    "packing.py",
    "panel_rows.py",
    "product_check.py",
    "quantized_dots.py",
    "quantized_panels.py",
    "quantized_tile.py",
}

_sched_yield = types.ExternalFunction("sched_yield", types.int32())
# For each function, Numba optimises all that it calls over again, so a level of calls
# here would add ten seconds. Inlining in Numba's own IR, ahead of LLVM, adds no level.
_inline_before_llvm = numba.njit(inline="always")


class Operation(IntEnum):
    """Names the kernel that a job runs."""

    LOOKUP = auto()
    QUANTIZED_LOOKUP = auto()
    NORM = auto()
    ACTIVATIONS = auto()
    LINEAR = auto()
    WRITE_CACHE = auto()
    ATTEND = auto()
    ROW_STATS = auto()
    PENALISE = auto()
    KEEP_ALLOWED = auto()
    KEEP_BETWEEN = auto()
    KEEP_BAND = auto()
    DRAW = auto()


def encode(operation: Operation, tasks: int, job: tuple[Any, ...]) -> bytes:
    """Returns a job's entry in a program. A program is its entries, joined."""
    entry = _entry_layout(type(job)).pack(operation, tasks, *_numbers_of(job))
    return entry.ljust(_ENTRY_SIZE)


def run(program: bytes, threads: int, scratch: int, scratch_size: int) -> None:
    """Runs a program to its end.

    `scratch` is the address of a buffer with `scratch_size` bytes for each thread.
    """
    _run_threads(_worker().address, program, threads, scratch, scratch_size)


def _numbers_of(fields: tuple[Any, ...]) -> list[float]:
    """Flattens a job. Any field of it that has tuples in it starts with one."""
    numbers: list[float] = []
    for field in fields:
        if not isinstance(field, tuple):
            numbers.append(field)
        elif isinstance(field[0], tuple):
            numbers += _numbers_of(field)
        else:  # most are flat, and this is much quicker
            numbers += field
    return numbers


@cache
def _entry_layout(job_type: type) -> struct.Struct:
    header = "qq"  # the operation and the number of tasks
    return struct.Struct(header + "".join(_struct_codes(job_type)))


def _struct_codes(annotation: type) -> Iterator[str]:
    """Yields the `struct` code of each number in a NamedTuple, which may be nested."""
    if annotation in _STRUCT_CODES:
        yield _STRUCT_CODES[annotation]
    else:
        for field in annotation.__annotations__.values():
            yield from _struct_codes(field)


def _numba_type(annotation: type) -> types.Type:
    """Returns Numba's type for `int`, for `float`, or for a NamedTuple of them."""
    if annotation in (int, float):
        return numba.typeof(annotation())
    fields = [_numba_type(field) for field in annotation.__annotations__.values()]
    return types.BaseTuple.from_types(fields, annotation)


@intrinsic
def _decode(_: Any, job_class: Any, address: Any) -> Any:
    """Reads a job of the given class from the fields that `encode` wrote."""
    job_type = _numba_type(job_class.instance_class)

    def generate(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any
    ) -> ir.Value:
        _, address = arguments
        layout = context.get_value_type(job_type)
        return builder.load(pointer(builder, address, layout))

    return job_type(job_class, types.int64), generate


@intrinsic
def _atomic_load(_: Any, address: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.load_atomic(pointer(builder, address, I64), "acquire", align=8)

    return lowered(types.int64, [types.int64], emit)


@intrinsic
def _fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Adds to a counter atomically, and returns what it held before."""

    def emit(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
        counter = pointer(builder, address, I64)
        return builder.atomic_rmw("add", counter, amount, "acq_rel")

    return lowered(types.int64, [types.int64, types.int64], emit)


@_inline_before_llvm
def _run_task(operation: int, fields: int, task: int, scratch: int) -> None:
    if operation == Operation.LINEAR:
        layers.apply_panel(_decode(layers.LinearJob, fields), task, scratch)
    elif operation == Operation.LOOKUP:
        layers.look_up(_decode(layers.LookupJob, fields), task)
    elif operation == Operation.QUANTIZED_LOOKUP:
        lookup = _decode(quantized_lookup.QuantizedLookupJob, fields)
        quantized_lookup.look_up_quantized(lookup, task)
    elif operation == Operation.ACTIVATIONS:
        inputs = _decode(activations.ActivationsJob, fields)
        activations.prepare_activations(inputs, task, scratch)
    elif operation == Operation.NORM:
        layers.add_and_normalise(_decode(layers.NormJob, fields), task)
    elif operation == Operation.WRITE_CACHE:
        cache_write.write_cache(_decode(attention.AttentionJob, fields), task, scratch)
    elif operation == Operation.ATTEND:
        attention.attend(_decode(attention.AttentionJob, fields), task, scratch)
    elif operation == Operation.ROW_STATS:
        sampling.row_stats(_decode(sampling.StatsJob, fields), task)
    elif operation == Operation.PENALISE:
        sampling.penalise(_decode(sampling.PenaltyJob, fields), task)
    elif operation == Operation.KEEP_ALLOWED:
        sampling.keep_allowed(_decode(sampling.AllowedJob, fields), task)
    elif operation == Operation.KEEP_BETWEEN:
        sampling.keep_between(_decode(sampling.BetweenJob, fields), task)
    elif operation == Operation.KEEP_BAND:
        band.keep_band(_decode(band.BandJob, fields), task, scratch)
    else:
        sampling.draw(_decode(sampling.DrawJob, fields), task)


@_inline_before_llvm
def _run_job(
    entry: int, counters: int, thread: int, threads: int, scratch: int
) -> None:
    """Does this thread's part of a job, and waits until all its tasks are done.

    A job has `threads + 1` counters, each on a cache line of its own. One for each
    thread counts the tasks taken from its share, and the last counts the tasks done.
    """
    operation = _atomic_load(entry)
    tasks = _atomic_load(entry + _TASKS_OFFSET)
    done_counter = counters + threads * CACHE_LINE
    for turn in range(threads):
        if _atomic_load(done_counter) == tasks:
            return
        owner = (thread + turn) % threads
        share_start = ceil_div(tasks * owner, threads)
        share_end = ceil_div(tasks * (owner + 1), threads)
        taken_counter = counters + owner * CACHE_LINE
        finished = 0
        while True:
            left = share_end - share_start - _atomic_load(taken_counter)
            if left <= 0:
                break
            # An atomic addition stalls the stream of weights, so a thread takes several
            # tasks at once. It takes fewer near the end, so that all finish together.
            count = min(ceil_div(left, 8), _MOST_TASKS_AT_ONCE)
            first = share_start + _fetch_add(taken_counter, count)
            for task in range(first, min(first + count, share_end)):
                _run_task(operation, entry + _FIELDS_OFFSET, task, scratch)
                finished += 1
        if finished:
            _fetch_add(done_counter, finished)

    spins = 0
    while _atomic_load(done_counter) < tasks:
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            _sched_yield()


def _compile_worker(sources_digest: str) -> Any:
    """Compiles the C function with which one thread goes through a program."""

    @cached_cfunc(types.int64(*[types.int64] * 6), error_model="numpy")
    def work(
        program: int, jobs: int, counters: int, thread: int, threads: int, scratch: int
    ) -> int:
        for job in range(jobs):
            entry = program + job * _ENTRY_SIZE
            job_counters = counters + job * (threads + 1) * CACHE_LINE
            _run_job(entry, job_counters, thread, threads, scratch)
        # Numba's cache notices a change to this file or to a closure variable, but not
        # to the files of the kernels. Using their digest makes it a closure variable.
        return len(sources_digest)

    return work


@cache
def _worker() -> Any:
    """Returns the worker, from Numba's cache unless a kernel's source has changed."""
    folder = Path(__file__).parent
    paths = sorted(folder.glob("*.py"))
    sources = [path for path in paths if path.name not in _HOST_FILES]
    sources.append(folder.parent / "noise.py")
    digest = hashlib.sha256(repr((BLOCK_SIZE, NO_TOKEN)).encode())
    for path in sources:
        digest.update(path.read_bytes())
    return _compile_worker(digest.hexdigest())


@cached_njit(parallel=True, nogil=True)
def _run_threads(
    worker: int, program: bytes, threads: int, scratch: int, scratch_size: int
) -> int:
    """Calls the worker once on each thread, with every counter at zero."""
    program_array = np.frombuffer(program, np.uint8)
    jobs = len(program_array) // _ENTRY_SIZE
    # The spare line gives an empty program a counter to return too.
    lines = jobs * (threads + 1) + 1
    counter_array = np.empty((lines, CACHE_LINE // _FIELD_SIZE), np.int64)
    for line in range(lines):
        counter_array[line, 0] = 0

    entries = np.int64(program_array.ctypes.data)
    counters = np.int64(counter_array.ctypes.data)
    if threads == 1:
        call_address(worker, (entries, jobs, counters, np.int64(0), threads, scratch))
    else:
        for index in numba.prange(threads):
            thread = np.int64(index)
            own_scratch = scratch + thread * scratch_size
            arguments = (entries, jobs, counters, thread, threads, own_scratch)
            call_address(worker, arguments)
    # Reading the array keeps Numba from freeing it while the threads use its address.
    return counter_array[0, 0]
