"""What the primitives take and return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from typica.kernels.quantized import QuantizedWeight
from typica.kernels.weight import Weight

BLOCK_SIZE = 32
"""The number of tokens in one block of the KV cache."""

NO_TOKEN = -1
"""What `draw` gives for a row that has a NaN, a +inf, or no token left."""

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or a layer norm when it has a bias."""

    weight: Tensor  # [width], float32
    eps: float
    bias: Tensor | None = None  # [width], float32


Embeddings = Tensor | QuantizedWeight
"""A table of `[tokens, width]`."""


@dataclass(frozen=True)
class Linear:
    """A layer that computes `activation(x @ weight.T + bias)`.

    In a gated layer the first half of the outputs is the gate, and the result is
    `activation(gate) * second_half`.
    """

    parts: Sequence[Weight]
    """The weight, as one run of outputs for each way in which they are stored.

    Most layers have one part. A gated layer has at most two, which are its halves.
    """
    bias: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False

    @property
    def inputs(self) -> int:
        return self.parts[0].inputs

    @property
    def outputs(self) -> int:
        """The rows of the weight, of which a gated layer's result has half."""
        return sum(part.outputs for part in self.parts)


@dataclass(frozen=True)
class Attention:
    """The settings of one layer's causal attention."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    """A token sees this many tokens, itself included. With 0 it sees all."""
    soft_cap: float = 0.0
    """Unless this is 0, scores become `soft_cap * tanh(score / soft_cap)`."""
    rope_table: Tensor | None = None
    """RoPE's cosines and then its sines: `[rows, size]`, float32.

    Dimension `i` rotates with `i + size / 2`. Those from `size` on do not rotate.
    """
    query_norm: Norm | None = None
    """QK-norm: an RMS norm over each head, before RoPE. It comes with `key_norm`."""
    key_norm: Norm | None = None
    int8_cache: bool = False
    """Whether keys and values are cached in 8 bits, as `int8_cache.py` describes."""

    @property
    def hadamard_size(self) -> int:
        """The channels that an 8-bit cache transforms together.

        It is the largest power of two that divides the head size.
        """
        return self.head_size & -self.head_size


class KVCache(NamedTuple):
    """One layer's keys and values. Each is `[blocks, ...]`, as its kernels like it.

    In an 8-bit cache each is `[blocks, bytes]`, int8, and holds its scales too.
    """

    keys: Tensor
    values: Tensor


class Batch(NamedTuple):
    """The tokens of one step as attention sees them, one sequence after another.

    Every tensor is int32 and contiguous. A step may be padded to a fixed shape, with
    empty sequences and with tokens after the last sequence. What is computed for such
    a token is arbitrary. If there are no more tokens than sequences, no sequence has
    more than one.
    """

    positions: Tensor
    """`[tokens]`. They are consecutive in a sequence, which ends at its last one."""
    slot_mapping: Tensor
    """`[tokens]`: `block * BLOCK_SIZE + offset` for each token's key and value."""
    query_starts: Tensor
    """`[sequences + 1]`: where each sequence's tokens start."""
    block_tables: Tensor
    """`[sequences, most blocks]`. Entries past a sequence's end are arbitrary."""
    rope_rows: Tensor
    """`[tokens]`: each token's row of the RoPE table, which is usually its position."""


class RowStats(NamedTuple):
    """Statistics of rows of logits. Each is `[rows]`."""

    peak: Tensor
    """The largest logit."""
    log_total: Tensor
    """The log-sum-exp, so a token's logprob is `logit - log_total`.

    It is NaN in the rows for which `draw` gives `NO_TOKEN`.
    """
    mean: Tensor
    """The expected logit, so a token's deviation is `mean - logit`."""
    alive: Tensor
    """The number of finite logits."""
    spread: Tensor
    """The population standard deviation of the finite logits, unweighted."""

    @property
    def entropy(self) -> Tensor:
        return self.log_total - self.mean


class Band(NamedTuple):
    """The tokens nearest to a centre that together reach a target.

    A token's distance is `|logit - centre|`. The token that reaches the target is in
    the band, and so is every token at the same distance. The nearest is always in it.
    Tensors are `[rows]`, float32. The last four come together or not at all.
    """

    centre: Tensor
    target: Tensor
    """With `log_total` this is a probability mass, and 1 or more leaves the row alone.

    Without it this is a number of tokens, and 0 or less leaves the row alone.
    """
    log_total: Tensor | None = None
    upper_scale: Tensor | None = None
    """It multiplies the distance of the logits above the centre."""
    unscaled: Tensor | None = None
    """`[vocab]`, uint8: the tokens that `upper_scale` spares."""
    extra_from: Tensor | None = None
    """The logits from this up to `extra_below` are kept besides the band."""
    extra_below: Tensor | None = None


class Penalties(NamedTuple):
    """The repetition, frequency and presence penalties of some rows.

    The first six have an entry for each penalised row. The last two are tables of
    `[slots, vocab]`. `rows` and `slots` are int32, and the rest float32.
    """

    rows: Tensor
    """The row of the logits."""
    slots: Tensor
    """The row of the two tables."""
    since: Tensor
    """The repetition penalty falls on the tokens whose `last_seen` is greater."""
    repetition: Tensor
    """It divides a positive logit, and multiplies a negative one."""
    frequency: Tensor
    """It is then subtracted once for each count."""
    presence: Tensor
    """It is subtracted once if the count is not 0."""
    last_seen: Tensor
    """One more than the token's last position, or 0."""
    counts: Tensor
    """How often the token stands in the reply."""
