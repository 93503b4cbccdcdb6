"""What the primitives take and return."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

BLOCK_SIZE = 32
"""Tokens in one block of the KV cache."""

NO_TOKEN = -1
"""What `draw` gives for a row that has a NaN, a +inf, or no token left."""

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm when it has a bias."""

    weight: Tensor  # [width], float32
    eps: float
    bias: Tensor | None = None  # [width], float32


@dataclass(frozen=True)
class Linear:
    """`activation(x @ weight.T + bias)`.

    When gated, the weight's first half is the gate: the result is `activation(gate) * rest`.
    """

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False


@dataclass(frozen=True)
class Attention:
    """One layer's causal attention."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # a token sees this many, itself included; 0 for all
    soft_cap: float = 0.0  # scores become `cap * tanh(score / cap)`; 0 for none
    # [rows, RoPE size], float32: cosines, then sines. Dimension i turns with i + size / 2,
    # and those past the RoPE size stay as they are.
    rope_table: Tensor | None = None
    query_norm: Norm | None = (
        None  # RMS over each head, before the rotation; both or neither
    )
    key_norm: Norm | None = None


class KVCache(NamedTuple):
    """One layer's keys and values: `[blocks, ...]`, the rest as its kernels like it."""

    keys: Tensor
    values: Tensor


class Batch(NamedTuple):
    """The tokens of one step, packed sequence after sequence. Every tensor is int32 and contiguous.

    A step may be padded to a fixed shape, with empty sequences and with tokens after the last sequence.
    What is computed for such a token is arbitrary. If there are no more tokens than sequences, no
    sequence has more than one.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]; consecutive within a sequence, whose context ends at its last one
    slot_mapping: (
        Tensor  # [tokens]: block * BLOCK_SIZE + offset of each token's key and value
    )
    query_starts: Tensor  # [sequences + 1]: where each sequence's tokens start
    block_tables: (
        Tensor  # [sequences, most blocks]; entries past the context are arbitrary
    )
    rope_rows: Tensor  # [tokens]: each token's row of the RoPE table, which is usually its position


class RowStats(NamedTuple):
    """Statistics of rows of logits, each `[rows]`. `log_total` is NaN where `draw` gives `NO_TOKEN`."""

    peak: Tensor  # the largest logit
    log_total: Tensor  # log of the sum of exp(logit): a token's log-probability is logit - log_total
    mean: Tensor  # the expected logit: a token's deviation is mean - logit
    alive: Tensor  # how many logits are finite
    spread: Tensor  # the population standard deviation of the finite logits, unweighted

    @property
    def entropy(self) -> Tensor:
        return self.log_total - self.mean


class Band(NamedTuple):
    """The tokens nearest to a centre that together reach a target. Tensors are `[rows]`, float32.

    A token's distance is `|logit - centre|`. The token that reaches the target is in the band, and
    so is every token at the same distance; the nearest is always in it.
    """

    centre: Tensor
    # With `log_total`, a probability mass, and 1 or more leaves the row alone.
    # Without it, a number of tokens, and 0 or less leaves the row alone.
    target: Tensor
    log_total: Tensor | None = None
    # The next four come together or not at all.
    upper_scale: Tensor | None = (
        None  # multiplies the distance of logits above the centre...
    )
    unscaled: Tensor | None = None  # ...but for these tokens: [vocab], uint8
    extra_from: Tensor | None = (
        None  # logits in [extra_from, extra_below) are kept besides the band
    )
    extra_below: Tensor | None = None


class Penalties(NamedTuple):
    """The repetition, frequency and presence penalties of some rows, and the tokens that they fall on."""

    rows: Tensor  # [penalised], int32: the row of the logits that each of the next five is for
    slots: Tensor  # [penalised], int32: its row in the two tables
    since: Tensor  # [penalised], float32: the repetition penalty falls on tokens last seen after this
    repetition: Tensor  # [penalised], float32: divides a positive logit, and multiplies a negative one
    frequency: Tensor  # [penalised], float32: then subtracted for each count
    presence: Tensor  # [penalised], float32: and once for any count
    last_seen: (
        Tensor  # [slots, vocab], float32: one more than the token's last position, or 0
    )
    counts: Tensor  # [slots, vocab], float32: how often the token stands in the reply
