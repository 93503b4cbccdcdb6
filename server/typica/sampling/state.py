"""What the sampler knows of the model, and of each sequence."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Protocol, Self

import numpy as np

from typica.kernels.transfer import Array
from typica.sampling.masks import Bans, TokenSet, mask_without
from typica.sampling.params import SamplingParams


@dataclass(frozen=True)
class SpecialIds:
    end_of_sequence: frozenset[int]
    special: frozenset[int]  # λ leaves these unscaled; they include the first
    newline: int

    @classmethod
    def within(
        cls,
        vocab_size: int,
        end_ids: Iterable[int | None],
        special: Iterable[int],
        newline: int,
    ) -> Self:
        """Leaves out the ids that the model has no logit for."""
        ends = frozenset(
            token for token in end_ids if token is not None and 0 <= token < vocab_size
        )
        return cls(
            ends, ends | {token for token in special if token < vocab_size}, newline
        )


class Constraint(Protocol):
    """A rule that follows the reply token by token, such as a grammar."""

    @property
    def failure(self) -> str | None:
        """Why it allows nothing more, if it has run into a limit of its own."""

    def has_mask(self) -> bool:
        """Starts work on the next token's mask, and tells whether it is ready."""

    def mask(self) -> Array:
        """The tokens that may come next, in the form that `keep_allowed` reads. It waits if need be."""

    def accept(self, token: int) -> None: ...

    def roll_back(self, tokens: int) -> None: ...


class Additions(NamedTuple):
    """Amounts to add to logits, listed sequence after sequence."""

    counts: Sequence[int] | Array  # how many of the tokens belong to each sequence
    tokens: Array
    amounts: Array  # float32


@dataclass(eq=False)
class SamplingState:
    params: SamplingParams
    tokens: "array[int]"  # the prompt, then the reply so far; the engine appends to it
    prompt_length: int
    stream: int  # of random numbers
    bans: Bans
    newline: int = -1
    dry_breakers: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    vetoes: TokenSet = 0  # what banned phrases rule out for the next token
    retries: int = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def may_be_masked(self) -> bool:
        return (
            bool(self.constraint or self.params.banned_strings)
            or self.bans.before_min_tokens is not None
        )

    def allowed(self) -> Array | None:
        """The mask of the tokens that may be drawn next, or None if all may."""
        is_early = self.generated < self.params.min_tokens
        mask = self._narrowed(
            self.bans.before_min_tokens if is_early else self.bans.usual
        )
        if self.constraint and mask is not None and not mask.any():
            return self._narrowed(self.bans.at_the_end)
        return mask

    def _narrowed(self, unbanned: Array | None) -> Array | None:
        masks = [] if unbanned is None else [unbanned]
        if self.vetoes:
            masks.append(mask_without(self.vetoes, self.bans.vocab_size))
        if self.constraint:
            masks.append(self.constraint.mask())
        return reduce(np.bitwise_and, masks) if masks else None
