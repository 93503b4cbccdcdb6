"""What the sampler knows of the model, and of each sequence."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from typica.kernels.transfer import Array
from typica.sampling.logprobs import LogprobOptions
from typica.sampling.masks import Bans, TokenSet, mask_without
from typica.sampling.params import SamplingParams


@dataclass(frozen=True)
class SpecialIds:
    """The tokens that some samplers treat apart."""

    end_of_sequence: frozenset[int]
    special: frozenset[int]  # λ leaves these unscaled; they include the end tokens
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
        named_ends = [token for token in end_ids if token is not None]
        ends = frozenset(token for token in named_ends if 0 <= token < vocab_size)
        others = {token for token in special if token < vocab_size}
        return cls(ends, ends | others, newline)


class Constraint(Protocol):
    """A rule that follows the reply token by token, such as a grammar."""

    @property
    def failure(self) -> str | None:
        """Why it allows nothing more, if it has run into a limit of its own."""

    def mask_is_ready(self) -> bool:
        """Starts work on the next token's mask, and tells whether it is ready."""

    def mask(self) -> Array:
        """Returns the tokens that may come next, as `keep_allowed` reads them.

        It waits for them if need be.
        """

    def accept(self, token: int) -> None: ...

    def roll_back(self, tokens: int) -> None: ...


class StageState:
    """What a stage remembers of one sequence. A subclass overrides what it needs."""

    def accept(self, token: int) -> None:
        """Is called when the reply has gained a token."""

    def roll_back(self, tokens: int) -> None:
        """Is called when the reply loses its last tokens, and must undo `accept`."""

    def leave_batch(self) -> None:
        """Is called when the sequence is no longer drawn for. It may come back."""


_State = TypeVar("_State", bound=StageState)


@dataclass(eq=False)
class SamplingState:
    """One sequence as the sampler sees it."""

    params: SamplingParams
    tokens: "array[int]"
    """The prompt and the reply so far. The engine's sequence owns and changes it."""
    prompt_length: int
    stream: int
    """It names the sequence's random numbers."""
    bans: Bans
    dry_breakers: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    logprobs: LogprobOptions | None = None
    vetoes: TokenSet = 0
    """What banned phrases rule out for the next token."""
    retries: int = 0
    """How often the reply has gone back. Each retry gets new random numbers."""
    _stage_states: dict[type, Any] = field(default_factory=dict)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def stage_state(self, kind: type[_State]) -> _State:
        """Returns this sequence's state of that kind, which the first call makes."""
        if kind not in self._stage_states:
            self._stage_states[kind] = kind()
        return self._stage_states[kind]

    def accept(self, token: int) -> None:
        if self.constraint is not None:
            self.constraint.accept(token)
        for state in self._stage_states.values():
            state.accept(token)

    def roll_back(self, tokens: int) -> None:
        if self.constraint is not None:
            self.constraint.roll_back(tokens)
        for state in self._stage_states.values():
            state.roll_back(tokens)

    def leave_batch(self) -> None:
        for state in self._stage_states.values():
            state.leave_batch()

    @property
    def may_be_masked(self) -> bool:
        has_bans = self.bans.before_min_tokens is not None
        return has_bans or bool(self.constraint or self.params.banned_strings)

    def allowed(self) -> Array | None:
        """Returns the mask of the tokens that may be drawn next, or None if all may."""
        is_early = self.generated < self.params.min_tokens
        unbanned = self.bans.before_min_tokens if is_early else self.bans.usual
        mask = self._narrowed(unbanned)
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
