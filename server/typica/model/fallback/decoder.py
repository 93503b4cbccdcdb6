"""A decoder made of transformers' own modules, with our attention and output layer."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from typica.kernels.check import Workload
from typica.kernels.interface import Kernels
from typica.kernels.operands import Attention, Batch, Linear
from typica.kernels.weight import DenseWeight
from typica.model.cache_layout import CacheLayout
from typica.model.decoder import ForwardInputs, LayerInputs
from typica.model.fallback.attention_hook import hook_attention, unsupported

_TRIAL_TOKENS = 24  # they fit in one block
# The trial has to run past the window. A real window has thousands of tokens, so the
# trial narrows it.
_TRIAL_WINDOW = 6


class FallbackDecoder:
    """A `Decoder` for any family with plain causal attention. It takes the model over.

    No test knows such a family, so `verify` tries it against its unchanged self.
    """

    replayable = False
    short_rope = None

    def __init__(self, model: PreTrainedModel, kernels: Kernels) -> None:
        if _has_long_rope(model):
            reason = "its positions would depend on the other requests in a batch"
            raise unsupported(model, reason)
        self.kernels = kernels
        self._model = model.requires_grad_(False)
        device = kernels.device
        self._trial = torch.arange(_TRIAL_TOKENS, dtype=torch.int32, device=device)
        with _narrowed_window(model):
            output = model(self._trial[None].long(), use_cache=False)
        self._expected_logits = output.logits[0, -1].float()
        self.vocab_size = len(self._expected_logits)

        probe = hook_attention(model)
        self.attentions = probe.attentions
        self.cache_needs = probe.cache_needs
        self._head = _Head(model.get_output_embeddings(), kernels)
        model.set_output_embeddings(self._head)

    @property
    def workload(self) -> Workload:
        return Workload(self.attentions, self._head.linear)

    def with_int8_cache(self) -> Self:
        twin = copy.copy(self)
        twin.attentions = [replace(layer, int8_cache=True) for layer in self.attentions]
        return twin

    def verify(self) -> None:
        expected = self._expected_logits
        error = (self._run_trial() - expected).norm() / expected.norm()
        tolerance = math.sqrt(torch.finfo(self.kernels.dtype).eps)
        if not error < tolerance:  # NaN fails too
            reason = "its logits over a paged cache differ from transformers'"
            raise unsupported(self._model, reason)

    def forward(self, inputs: ForwardInputs, logits: Tensor) -> None:
        logits.copy_(self._logits(self.attentions, inputs))

    def _logits(self, attentions: Sequence[Attention], inputs: ForwardInputs) -> Tensor:
        layers = zip(attentions, inputs.layers, strict=True)

        def attend(
            _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _options: Any
        ) -> Tensor:
            """Maps `[1, heads, tokens, size]` to `[1, tokens, heads, size]`."""
            attention, layer = next(layers)
            heads = torch.cat([query, key, value], dim=1)[0]
            qkv = heads.transpose(0, 1).flatten(1).contiguous()
            out = self.kernels.attend(qkv, attention, layer.cache, layer.batch)
            return out.view(1, len(qkv), attention.heads, attention.head_size)

        output = self._model(
            inputs.token_ids[None].long(),
            position_ids=inputs.positions[None].long(),
            logits_to_keep=inputs.logit_rows.long(),
            use_cache=False,
            paged_attention=attend,
        )
        return output.logits[0]

    def _run_trial(self) -> Tensor:
        """Returns the last token's logits, from a step of its own.

        They are right only if the KV cache is all that the model remembers.
        """
        # An 8-bit cache would hide small faults of the hook behind its own rounding.
        exact = [replace(layer, int8_cache=False) for layer in self.attentions]
        attentions = [self._narrowed(attention) for attention in exact]
        layout = CacheLayout.plan(
            attentions, self.cache_needs, context=_TRIAL_TOKENS, step_tokens=1
        )
        caches = layout.allocate(self.kernels, blocks=1)
        for tokens in (self._trial[:-1], self._trial[-1:]):
            # Each token's id is also its position, and its slot in the one block.
            batch = Batch(
                positions=tokens,
                slot_mapping=tokens,
                query_starts=tokens.new_tensor([0, len(tokens)]),
                block_tables=tokens.new_zeros(1, 1),
                rope_rows=tokens,
            )
            layers = [LayerInputs(cache.kv, batch) for cache in caches]
            last_token = tokens.new_tensor([len(tokens) - 1])
            inputs = ForwardInputs(tokens, tokens, layers, last_token)
            logits = self._logits(attentions, inputs)
        return logits[0].float()

    def _narrowed(self, attention: Attention) -> Attention:
        if attention.window != _stated_window(self._model):
            return attention
        return replace(attention, window=min(attention.window, _TRIAL_WINDOW))


class _Head(nn.Module):
    """An output layer whose logits are never rounded below float32."""

    def __init__(self, head: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self.linear = kernels.pack(Linear([DenseWeight(head.weight.data)], head.bias))
        self._kernels = kernels
        self._vocab_size = head.out_features

    def forward(self, hidden: Tensor) -> Tensor:
        x = hidden[0].to(self._kernels.dtype).contiguous()
        logits = x.new_empty((len(x), self._vocab_size), dtype=torch.float32)
        self._kernels.logits(x, self.linear, 0.0, logits)
        return logits[None]


def _has_long_rope(model: PreTrainedModel) -> bool:
    """A config has one set of RoPE parameters, or a set for each type of layer."""
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    rope_types = [rope.get("rope_type") for rope in (parameters, *by_layer_type)]
    return "longrope" in rope_types


def _stated_window(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "sliding_window", None) or 0


@contextmanager
def _narrowed_window(model: PreTrainedModel) -> Iterator[None]:
    """This works because transformers builds its masks from the config on each call."""
    window = _stated_window(model)
    if window <= _TRIAL_WINDOW:
        yield
        return
    config = model.config.get_text_config()
    config.sliding_window = _TRIAL_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window
