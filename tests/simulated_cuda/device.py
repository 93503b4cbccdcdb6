"""The state of the simulated card, and the rules that work on it must keep."""

import traceback
import weakref
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from tests.simulated_cuda.allocator import MB, Allocator

DEFAULT_STREAM = 0
_WORKSPACE_SIZE = 32 * MB


class Card(NamedTuple):
    memory: int
    context: int  # what the driver takes of it before anything is allocated
    capability: tuple[int, int]


RTX_4090 = Card(24080 * MB, 390 * MB, (8, 9))
T4 = Card(14930 * MB, 105 * MB, (7, 5))


class Kind(Enum):
    MIXED_DEVICES = "mixed devices"
    HOST_WAIT = "host wait"
    ILLEGAL_IN_CAPTURE = "illegal in a capture"
    LATE_COMPILE = "compile after start-up"
    LATE_CAPTURE = "capture after start-up"
    FREED_MEMORY = "replay over freed memory"


class Fault(NamedTuple):
    kind: Kind
    detail: str
    place: str


@dataclass
class Recording:
    """What a capture has seen."""

    pool: object
    stream: int
    work: list = field(default_factory=list)
    memory: dict = field(
        default_factory=dict
    )  # weak references to what it uses outside its own pool


class Device:
    """With `values` it computes, on the CPU and in Triton's interpreter.

    Without, it has only shapes.
    """

    def __init__(self, card, values):
        self.card = card
        self.values = values
        self.allocator = Allocator(card.memory - card.context)
        self.stream = DEFAULT_STREAM
        self.recording = None
        self.is_serving = False
        self.faults = []
        self.counts = Counter()
        self.compiled = set()
        # For planting faults: what runs in place of a Triton kernel, by name.
        self.broken_kernels = {}
        self._workspaces = {}
        # Each download that has not arrived, with its place in the queue.
        self._downloads = []
        self._queued = self._awaited = 0
        self._waits_in_step = 0

    def report(self, kind, detail):
        frames = [
            frame
            for frame in traceback.extract_stack()
            if "/server/typica/" in frame.filename
        ]
        place = (
            f"{frames[-1].filename.split('/server/')[-1]}:{frames[-1].lineno}"
            if frames
            else "a test"
        )
        self.faults.append(Fault(kind, detail, place))

    def refuse(self, kind, detail):
        """For what a real device would not let pass."""
        self.report(kind, detail)
        raise RuntimeError(f"CUDA error: {kind.value}: {detail}")

    def forbid_in_capture(self, action):
        if self.recording:
            self.refuse(Kind.ILLEGAL_IN_CAPTURE, action)

    def allocate(self, size):
        return self.allocator.allocate(
            size, self.recording and self.recording.pool, self.stream
        )

    def launch(self, work, allocations):
        """Runs `work`, or records it in a capture.

        It is None when there is nothing to compute.
        """
        if self.recording:
            self.recording.work += [work] if work else []
            for allocation in allocations:
                if allocation.pool is None:
                    self.recording.memory[weakref.ref(allocation)] = None
            return
        self._queued += 1
        if work:
            work()

    def compile(self, name, variant):
        if (name, variant) not in self.compiled:
            self.forbid_in_capture(f"compiling {name}")
            self.compiled.add((name, variant))
            if self.is_serving:
                self.report(Kind.LATE_COMPILE, name)

    def cublas_workspace(self):
        if self.stream not in self._workspaces:
            self.forbid_in_capture("setting cuBLAS up for a stream")
            self._workspaces[self.stream] = self.allocate(_WORKSPACE_SIZE)
        return self._workspaces[self.stream]

    def drop_cublas_workspace(self, stream):
        self._workspaces.pop(stream, None)

    def download(self, arrive):
        """A copy to the host, which holds rubbish until the host has waited for it."""
        self.forbid_in_capture("a copy to the host")
        self._queued += 1
        self._downloads.append((self._queued, arrive))

    def mark(self):
        """The end of the queue, as an event records it."""
        return self._queued

    def begin_step(self):
        self.counts["steps"] += self.is_serving
        self._waits_in_step = 0

    def wait_for_event(self, mark):
        """A step may wait once, for the tokens of the step before."""
        self.forbid_in_capture("waiting for an event")
        if mark > self._awaited and self.is_serving:
            self.counts["waits"] += 1
            self._waits_in_step += 1
            if self._waits_in_step > 1:
                self.report(Kind.HOST_WAIT, "a second event in one step")
        self._drain(mark)

    def wait_for_everything(self, action):
        self.forbid_in_capture(action)
        if self.is_serving:
            self.report(Kind.HOST_WAIT, action)
        self._drain(self._queued)

    def _drain(self, mark):
        self._awaited = max(self._awaited, mark)
        while self._downloads and self._downloads[0][0] <= mark:
            self._downloads.pop(0)[1]()
