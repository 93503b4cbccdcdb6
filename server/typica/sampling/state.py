"""What the sampler knows of the model, and of each sequence."""

from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

from typica.kernels.transfer import Array
from typica.sampling.params import SamplingParams


@dataclass(frozen=True)
class NotableTokens:
    end_of_sequence: frozenset[int]
    special: frozenset[int]  # λ leaves these unscaled; they include the first
    newline: int

    @classmethod
    def within(
        cls, vocab_size: int, end_ids: Iterable[int | None], special: Iterable[int], newline: int
    ) -> Self:
        """Leaves out the ids that the model has no logit for."""
        ends = frozenset(token for token in end_ids if token is not None and 0 <= token < vocab_size)
        return cls(ends, ends | {token for token in special if token < vocab_size}, newline)


class Constraint(Protocol):
    """A rule that follows the reply token by token, such as a grammar."""

    @property
    def failure(self) -> str | None:
        """Why it allows nothing more, if it has run into a limit of its own."""

    def write_mask(self, allowed: Array) -> None:
        """Sets the bits of the tokens that may come next."""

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
    end_ids: frozenset[int] = frozenset()
    newline: int = -1
    dry_breakers: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    vetoes: dict[int, list[int]] = field(default_factory=dict)  # by index in the reply
    retries: int = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def banned_now(self) -> Collection[int]:
        """The tokens that may not stand at the next place of the reply."""
        place = self.generated
        vetoed = self.vetoes.get(place, ())
        if self.params.ban_eos_token or place < self.params.min_tokens:
            return [*vetoed, *self.end_ids]
        return vetoed

    def veto(self, index: int) -> None:
        """The reply is about to be cut back to `index` tokens, and must not go on as it did."""
        self.vetoes = {at: tokens for at, tokens in self.vetoes.items() if at <= index}
        self.vetoes.setdefault(index, []).append(self.tokens[self.prompt_length + index])
        self.retries += 1
        if self.constraint is not None:
            self.constraint.roll_back(self.generated - index)
