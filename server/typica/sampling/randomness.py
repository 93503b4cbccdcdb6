"""The random numbers of a reply. They depend on nothing else in the batch, nor on how it was scheduled.

A reply has a stream: a hash of its seed and its prompt. Each number is a hash of that stream,
the token's place in the reply, the number of retries so far, and the purpose.
"""

import hashlib
from array import array
from enum import IntEnum

import numpy as np

from typica.kernels.transfer import Array

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class Purpose(IntEnum):
    DRAW = 0
    XTC = 1


def prompt_digest(prompt: "array[int]") -> bytes:
    return hashlib.sha256(prompt).digest()


def stream_of(seed: int, digest: bytes) -> int:
    """The prompt counts, or one seed over many prompts would favour the same token at the same place."""
    key = (seed % 2**64).to_bytes(8) + digest
    return int.from_bytes(hashlib.sha256(key).digest()[:8])


def random_words(
    streams: Array, places: Array, retries: Array, purpose: Purpose
) -> Array:
    """Two 32-bit words for each row, from SplitMix64. The arrays are uint64."""
    counters = (retries << 32) + places * len(Purpose) + int(purpose)
    bits = streams + counters * _GOLDEN_GAMMA
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return (bits ^ (bits >> 31)).view(np.int32).reshape(-1, 2)
