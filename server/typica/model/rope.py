"""Rotary position embeddings (RoPE): a model's tables of cosines and sines."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


class ShortRope(NamedTuple):
    """Long RoPE gives a short sequence other frequencies, which follow in the table."""

    limit: int  # the most tokens in a short sequence
    offset: int  # the row of the table at which its frequencies start


@dataclass(frozen=True)
class Rope:
    """The RoPE of some layers. transformers supplies each way of scaling it."""

    config: Any = field(compare=False)
    size: int  # how many of a head's dimensions rotate
    layer_type: str | None = None  # for a config with settings for each type of layer

    def short_rope(self, context: int) -> ShortRope | None:
        """Returns None if all sequences within the context use the same frequencies."""
        if self._parameters["rope_type"] != "longrope":
            return None
        limit = self._parameters["original_max_position_embeddings"]
        return ShortRope(limit, offset=context) if context > limit else None

    def table(self, context: int) -> Tensor:
        """Returns the table that `Attention.rope_table` describes."""
        short_rope = self.short_rope(context)
        lengths = [context, short_rope.limit] if short_rope else [context]
        return torch.cat([self._table_for(length) for length in lengths])

    @property
    def _parameters(self) -> dict[str, Any]:
        parameters = self.config.rope_parameters
        return parameters[self.layer_type] if self.layer_type else parameters

    def _table_for(self, length: int) -> Tensor:
        frequencies, gain = self._frequencies_and_gain(length)
        angles = torch.outer(torch.arange(length).float(), frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * gain

    def _frequencies_and_gain(self, length: int) -> tuple[Tensor, float]:
        rope_type = self._parameters["rope_type"]
        if rope_type == "default":
            exponents = torch.arange(0, self.size, 2).float() / self.size
            return 1.0 / self._parameters["rope_theta"] ** exponents, 1.0
        scaled = ROPE_INIT_FUNCTIONS[rope_type]
        return scaled(self.config, seq_len=length, layer_type=self.layer_type)
