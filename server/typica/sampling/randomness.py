"""The random numbers of a reply, which depend on no other sequence and on no schedule.

A reply has a stream: a hash of its seed and its prompt. Each number is a hash of that
stream, the token's index in the reply, the number of retries so far, and the purpose.
"""

import hashlib
from array import array
from enum import IntEnum

import numpy as np

from typica.jit import cached_njit
from typica.kernels.transfer import Array

# The constants of SplitMix64.
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


class Purpose(IntEnum):
    """What a number is for. Each purpose has numbers of its own."""

    DRAW = 0
    XTC = 1


def prompt_digest(prompt: "array[int]") -> bytes:
    return hashlib.sha256(prompt).digest()


def stream_of(seed: int, digest: bytes) -> int:
    """The prompt counts, or one seed would favour the same token under many prompts."""
    key = (seed % 2**64).to_bytes(8) + digest
    return int.from_bytes(hashlib.sha256(key).digest()[:8])


@cached_njit()
def random_words(
    streams: Array, counters: Array, purpose: int, rows: Array, out: Array
) -> None:
    """Writes two int32 to each of the `rows` of `out`.

    `counters` holds each sequence's number of generated tokens, and of retries.
    """
    for index, row in enumerate(rows):
        generated, retries = counters[index]
        # A new purpose must leave the others' numbers, or seeded texts would change.
        pair, half = divmod(purpose, 2)
        counter = (pair << 56) + (retries << 32) + 2 * generated + half
        bits = streams[index] + np.uint64(counter) * _GOLDEN_GAMMA
        bits = (bits ^ (bits >> np.uint64(30))) * _FIRST_MULTIPLIER
        bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_MULTIPLIER
        bits ^= bits >> np.uint64(31)
        out[row, 0] = np.int32(bits)
        out[row, 1] = np.int32(bits >> np.uint64(32))
