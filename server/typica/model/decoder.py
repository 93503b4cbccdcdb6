"""What the executor asks of a model, whether it is fused or runs in transformers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from typica.kernels.check import Workload
from typica.kernels.interface import Kernels
from typica.kernels.operands import Attention, Batch, KVCache
from typica.model.cache_needs import CacheNeed
from typica.model.rope import ShortRope


class LayerInputs(NamedTuple):
    """A layer's cache, and where the step's tokens lie in it."""

    cache: KVCache
    batch: Batch


class ForwardInputs(NamedTuple):
    """The inputs of one forward pass, on the device."""

    token_ids: Tensor  # [tokens], int32
    positions: Tensor  # [tokens], int32
    layers: Sequence[LayerInputs]
    logit_rows: Tensor  # [rows], int32: the tokens whose logits are wanted


class Decoder(Protocol):
    """A causal language model over a paged KV cache."""

    @property
    def kernels(self) -> Kernels: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def replayable(self) -> bool:
        """Whether `forward` computes through the primitives alone."""

    @property
    def attentions(self) -> Sequence[Attention]: ...

    @property
    def cache_needs(self) -> Sequence[CacheNeed]:
        """What each layer keeps of a sequence's past."""

    @property
    def short_rope(self) -> ShortRope | None: ...

    @property
    def workload(self) -> Workload:
        """What the start-up check must try."""

    def with_int8_cache(self) -> "Decoder":
        """Returns the same model, with every layer's keys and values in 8 bits."""

    def verify(self) -> None:
        """Raises if the model cannot run right. The primitives are checked by then."""

    def forward(self, inputs: ForwardInputs, logits: Tensor) -> None:
        """Runs the tokens, and writes a row of `logits` for each of `logit_rows`."""
