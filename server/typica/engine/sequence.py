"""A sequence as the scheduler sees it: integers only."""

import hashlib
from array import array
from dataclasses import dataclass, field

from typica.kernels.operands import BLOCK_SIZE


@dataclass(eq=False)
class Sequence:
    request: int
    tokens: "array[int]"  # the prompt, then the reply so far
    max_length: int
    cache_salt: bytes = b""
    # The logits of this token and all after it are still wanted, so the cache cannot stand in for them.
    prompt_logprobs_start: int | None = None

    arrival: int = 0  # its place in the order in which sequences came
    cache_variant: bytes = (
        b""  # tells apart the keys and values that the same tokens can have
    )
    is_paused: bool = False  # it keeps its place and its blocks, and runs no tokens
    in_flight: bool = (
        False  # one more token has been drawn, and has not reached the host
    )
    computed: int = (
        0  # tokens whose keys and values are in the cache, or on their way there
    )
    block_table: "array[int]" = field(default_factory=lambda: array("i"))
    published: int = 0  # how many of those blocks are in the prefix cache
    cached_tokens: int = 0  # of the prompt
    has_gone_back: bool = (
        False  # preempted or cut, so what it now finds cached may be its own work
    )
    _digests: list[bytes] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def is_finishing(self) -> bool:
        """Whether the token in flight ends it, and so will never run."""
        return self.in_flight and self.length >= self.max_length

    @property
    def run_length(self) -> int:
        """How many of its tokens need keys and values."""
        return len(self.tokens) if self.is_finishing else self.length

    @property
    def reusable_blocks(self) -> int:
        """How many blocks may come from the prefix cache. The last token always runs, for its logits."""
        return (
            len(self.tokens) - 1
            if self.prompt_logprobs_start is None
            else self.prompt_logprobs_start
        ) // BLOCK_SIZE

    def digest(self, block: int) -> bytes:
        """Names a full block's tokens and all those before them."""
        for index in range(len(self._digests), block + 1):
            digest = hashlib.sha256(
                self._digests[-1] if index else self._first_digest()
            )
            digest.update(self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])
            self._digests.append(digest.digest())
        return self._digests[block]

    def set_cache_variant(self, variant: bytes) -> None:
        self.cache_variant = variant
        self._digests.clear()

    def _first_digest(self) -> bytes:
        """Of a fixed length, so that no salt can pass for another salt and some tokens."""
        return (
            hashlib.sha256(self.cache_salt).digest()
            + hashlib.sha256(self.cache_variant).digest()
        )

    def cut(self, length: int) -> None:
        self.has_gone_back = True
        del self.tokens[length:]
        del self._digests[length // BLOCK_SIZE :]
