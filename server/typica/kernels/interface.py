"""Everything that the model and the sampler ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from typica.kernels.operands import (
    Attention,
    Band,
    Batch,
    Embeddings,
    KVCache,
    Linear,
    Norm,
    Penalties,
    RowStats,
)

Step = Callable[[], None]

PRIMITIVES = (
    "embed",
    "select",
    "norm",
    "linear",
    "logits",
    "attend",
    "row_stats",
    "penalise",
    "keep_allowed",
    "keep_between",
    "keep_band",
    "draw",
)
"""The methods of `Kernels` that compute. Start-up checks each of them."""


class Kernels(ABC):
    """The primitives of one device. `ReferenceKernels` defines what each computes.

    Matrices are contiguous. The residual stream and the logits are float32. The
    weights and the inputs of matrix products have `dtype`. So has the KV cache, unless
    a layer's `Attention` asks for 8 bits.
    """

    name: str

    replays: Literal["programs", "graphs"] | None = None
    """What `capture` makes.

    A program costs little to capture, so each shape of step is captured when it first
    comes. Capturing a graph stalls the device, so start-up captures a few shapes, and
    steps are padded to those.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    # Replay

    def replay_size(self, tokens: int) -> int:
        """Returns the number of tokens to which a graph pads a step of this many."""
        return tokens

    def capture(self, step: Step) -> Step:
        """Returns a quicker way to call `step` again, on what its tensors then hold.

        `step` must compute through the model's primitives alone, on tensors of fixed
        address and shape that the caller keeps alive. Capturing may run it.
        """
        return step

    # Layouts

    @abstractmethod
    def pack(self, linear: Linear) -> Linear:
        """Lays a layer out as `linear` and `logits` read it.

        Only these kernels can read the result, and it may have no `parts` left.
        """

    @abstractmethod
    def new_caches(
        self, groups: Sequence[Sequence[Attention]], blocks: int
    ) -> list[list[KVCache]]:
        """Allocates the KV cache, and returns a view of it for each layer.

        The groups lie on top of each other in the same memory. So a block has room
        for the layers of any one group, and must be given to one group at a time.
        """

    # The model

    @abstractmethod
    def embed(self, table: Embeddings, ids: Tensor, scale: float = 1.0) -> Tensor:
        """Returns rows of an embedding table, scaled, in float32."""

    @abstractmethod
    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """Returns these rows of `x`."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, update: Tensor | None = None) -> Tensor:
        """Adds `update` to `x` in place, and returns the norm of the sum in `dtype`."""

    @abstractmethod
    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        """Applies a linear layer.

        After an activation the result has `dtype`. Otherwise it has `dtype` or float32,
        whichever costs less.
        """

    @abstractmethod
    def logits(self, x: Tensor, head: Linear, soft_cap: float, out: Tensor) -> None:
        """Applies the output layer.

        The result is never rounded below float32, because typical sampling reads small
        differences between logits.
        """

    @abstractmethod
    def attend(
        self, qkv: Tensor, attention: Attention, cache: KVCache, batch: Batch
    ) -> Tensor:
        """Applies QK-norm and RoPE, writes to the KV cache, and runs paged attention.

        `qkv` is `[tokens, (heads + 2 * kv_heads) * head_size]`, and may be overwritten.
        The result is `[tokens, heads * head_size]` in `dtype`.

        Slots past a sequence's end may hold NaN. Blocks that lie wholly before every
        query's window may hold any keys, and any finite values.

        A value that is not finite is cached as 0, with a key of NaN. It then spoils
        only the tokens that see it. Cached as it is, it would spoil earlier tokens too,
        since even a weight of 0 does not silence a NaN.

        With an 8-bit cache, a token attends to the rounded keys and values even in its
        own step. The slots that no query sees may then hold any bytes.
        """

    # Sampling. Logits are [rows, vocab], and -inf marks a token that is out. No
    # primitive turns a row with NaN or +inf into one that can be drawn from.

    @abstractmethod
    def row_stats(self, logits: Tensor, *, counts: bool = False) -> RowStats:
        """Measures each row. Without `counts`, `alive` and `spread` are arbitrary."""

    @abstractmethod
    def penalise(self, logits: Tensor, penalties: Penalties) -> None:
        """Applies the repetition penalty, then the frequency and presence penalties."""

    @abstractmethod
    def keep_allowed(self, logits: Tensor, allowed: Tensor) -> None:
        """Masks the tokens whose bit in `allowed` is 0.

        `allowed` is `[rows, ceil(vocab / 32)]`, int32, with the low bit first.
        """

    @abstractmethod
    def keep_between(self, logits: Tensor, low: Tensor, high: Tensor) -> None:
        """Masks the logits below `low` or above `high`. A NaN bound masks nothing."""

    @abstractmethod
    def keep_band(self, logits: Tensor, band: Band) -> None:
        """Masks the tokens outside the band."""

    @abstractmethod
    def draw(
        self, logits: Tensor, keys: Tensor, temperature: Tensor, out: Tensor
    ) -> None:
        """Draws from each row's softmax at its temperature, into `out` (int32).

        This is the Gumbel-max trick: the token is the first largest of
        `logit + temperature * noise`, so temperature 0 is greedy. `keys` is
        `[rows, 2]`, int32, and `noise.py` turns it into the noise.
        """
