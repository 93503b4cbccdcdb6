"""Runs any other architecture in transformers' own modules, with our attention and output layer."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from typica.kernels.check import Workload
from typica.kernels.operands import BLOCK_SIZE, Attention, Batch, KVCache, Linear
from typica.kernels.reference import Kernels
from typica.model.hook import hook_attention, unsupported

_TRIAL_TOKENS = 24
# The trial has to run past the window. A real one has thousands of tokens, so the trial narrows it.
_TRIAL_WINDOW = 6


class _Head(nn.Module):
    def __init__(self, head: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self._kernels, self._size = kernels, head.out_features
        self.linear = kernels.pack(Linear(head.weight.data, head.bias), is_head=True)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = hidden.new_empty((hidden.shape[1], self._size), dtype=torch.float32)
        self._kernels.logits(
            hidden[0].to(self._kernels.dtype).contiguous(), self.linear, 0.0, logits
        )
        return logits[None]


class StockDecoder:
    replayable = False
    short_rope = None

    def __init__(self, model: PreTrainedModel, kernels: Kernels) -> None:
        if "longrope" in str(
            getattr(model.config.get_text_config(), "rope_parameters", "")
        ):
            raise unsupported(
                model, "its positions would depend on the other requests in a batch"
            )
        self._trial = torch.arange(
            _TRIAL_TOKENS, dtype=torch.int32, device=kernels.device
        )
        with _narrowed_window(model):
            self._expected = (
                model(self._trial[None].long(), use_cache=False).logits[0, -1].float()
            )

        self.kernels, self._model = kernels, model
        self.attentions = hook_attention(model)
        self.vocab_size = len(self._expected)
        head = _Head(model.get_output_embeddings(), kernels)
        model.set_output_embeddings(head)
        self.workload = Workload(self.attentions, head.linear)

    def verify(self) -> None:
        error = (
            self._in_two_steps(self._trial) - self._expected
        ).norm() / self._expected.norm()
        if not error < math.sqrt(torch.finfo(self.kernels.dtype).eps):
            raise unsupported(
                self._model, "its logits over a paged cache differ from transformers'"
            )

    def forward(
        self, batch: Batch, caches: Sequence[KVCache], rows: Tensor, logits: Tensor
    ) -> None:
        self._forward(self.attentions, batch, caches, rows, logits)

    def _forward(
        self,
        attentions: Sequence[Attention],
        batch: Batch,
        caches: Sequence[KVCache],
        rows: Tensor,
        logits: Tensor,
    ) -> None:
        layers = zip(attentions, caches, strict=True)

        def attend(
            _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _options: Any
        ) -> Tensor:
            qkv = (
                torch.cat([query, key, value], dim=1)[0]
                .transpose(0, 1)
                .flatten(1)
                .contiguous()
            )
            return self.kernels.attend(qkv, *next(layers), batch).view(
                1, len(qkv), query.shape[1], -1
            )

        output = self._model(
            batch.token_ids[None].long(),
            position_ids=batch.positions[None].long(),
            logits_to_keep=rows.long(),
            use_cache=False,
            paged_attention=attend,
        )
        logits.copy_(output.logits[0])

    def _in_two_steps(self, tokens: Tensor) -> Tensor:
        """The last logits. They are right only if the cache is all that the model remembers."""
        assert len(tokens) <= BLOCK_SIZE
        window = _stated_window(self._model)
        attentions = [
            replace(layer, window=min(window, _TRIAL_WINDOW))
            if layer.window == window
            else layer
            for layer in self.attentions
        ]
        caches = self.kernels.new_caches(attentions, 1)
        logits = tokens.new_empty((1, self.vocab_size), dtype=torch.float32)
        for part in (tokens[:-1], tokens[-1:]):
            batch = Batch(
                part,
                part,
                part,
                part.new_tensor([0, len(part)]),
                part.new_zeros(1, 1),
                part,
            )
            self._forward(
                attentions, batch, caches, part.new_tensor([len(part) - 1]), logits
            )
        return logits[0]


def _stated_window(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "sliding_window", None) or 0


@contextmanager
def _narrowed_window(model: PreTrainedModel) -> Iterator[None]:
    """transformers builds its masks from the config on each call."""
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
