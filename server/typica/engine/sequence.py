"""A sequence as the scheduler sees it, which is as integers only."""

import hashlib
from array import array
from dataclasses import dataclass, field

from typica.kernels.operands import BLOCK_SIZE


@dataclass
class HeldBlocks:
    """The part of the KV cache that a sequence holds. The cache manager keeps it."""

    tables: list["array[int]"] = field(default_factory=list)
    """A block table for each group of layers."""
    first_held: list[int] = field(default_factory=list)
    """For each table, the index before which its blocks have been freed."""
    published: int = 0
    """How many blocks of each table have been put in the prefix cache."""
    room: int = 0
    """The length up to which every table has blocks."""


@dataclass(eq=False)
class Sequence:
    """A prompt and one reply to it. Only its own methods change its tokens."""

    request: int
    tokens: "array[int]"
    max_length: int
    cache_salt: bytes = b""
    prompt_logprobs_start: int | None = None
    """The first position whose logits are still needed to score the prompt."""

    arrival: int = 0
    """Its place in the order in which sequences came."""
    computed: int = 0
    """How many tokens have their keys and values in the cache, or on the way there."""
    in_flight: bool = False
    """Whether one more token has been drawn, which has not reached the host."""
    draft: list[int] = field(default_factory=list)
    """Guesses at the next tokens, which run in the same step as the last token."""
    is_paused: bool = False
    """A paused sequence keeps its slot and its blocks, and runs no tokens."""
    has_started: bool = False
    cached_tokens: int = 0
    """How much of the prompt was in the prefix cache when it first started."""
    blocks: HeldBlocks = field(default_factory=HeldBlocks)
    uses_short_rope: bool = False
    _digests: list[bytes] = field(default_factory=list)

    @property
    def length(self) -> int:
        """The number of tokens, counting one that is in flight."""
        return len(self.tokens) + 1 if self.in_flight else len(self.tokens)

    @property
    def is_finishing(self) -> bool:
        """Whether the token in flight ends it, and so will never run."""
        return self.in_flight and self.length >= self.max_length

    @property
    def run_length(self) -> int:
        """How many tokens need room in the cache, counting the draft."""
        if self.is_finishing:
            return len(self.tokens)
        return self.length + len(self.draft)

    @property
    def reusable_blocks(self) -> int:
        """How many blocks may come from the prefix cache, which holds no logits."""
        if self.prompt_logprobs_start is not None:
            return self.prompt_logprobs_start // BLOCK_SIZE
        return (len(self.tokens) - 1) // BLOCK_SIZE

    def append(self, token: int) -> None:
        """Adds a token. If the draft guessed it, it has been computed already."""
        self.tokens.append(token)
        if not self.draft:
            return
        if self.draft.pop(0) == token:
            self.computed += 1
        else:
            self.draft.clear()

    def truncate(self, length: int) -> None:
        """Takes tokens back. The new last one must run again, for its logits."""
        del self.tokens[length:]
        del self._digests[length // BLOCK_SIZE :]
        self.computed = min(self.computed, length - 1)
        self.draft.clear()

    def switch_rope(self, *, short: bool) -> None:
        """The same tokens have other keys under the other frequencies of long RoPE."""
        self.uses_short_rope = short
        self._digests.clear()

    def digest(self, block: int) -> bytes:
        """Returns a hash of a full block's tokens, and of all those before them."""
        for index in range(len(self._digests), block + 1):
            digest = hashlib.sha256(self._digests[-1] if index else self._root_digest())
            digest.update(self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])
            self._digests.append(digest.digest())
        return self._digests[block]

    def _root_digest(self) -> bytes:
        """Its length is fixed, so no salt can pass for another salt and some tokens."""
        return hashlib.sha256(self.cache_salt).digest() + bytes([self.uses_short_rope])
