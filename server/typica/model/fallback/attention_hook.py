"""Replaces a transformers model's attention, and learns what each layer asks of it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from typica.errors import TypicaError
from typica.kernels.operands import Attention
from typica.model.cache_needs import CacheNeed, SharedWith, need_of

_PLAIN_LAYER_TYPES = {"full_attention", "sliding_attention"}


def unsupported(model: PreTrainedModel, reason: str) -> TypicaError:
    return TypicaError(
        f"The architecture {type(model).__name__} is not supported ({reason}): "
        "choose one from docs/models.md."
    )


class AttentionProbe:
    """Stands in for attention while one token runs, and notes each layer's settings."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.attentions: list[Attention] = []
        self.cache_needs: list[CacheNeed] = []
        self._model = model
        self._config = model.config.get_text_config()
        all_full = ["full_attention"] * self._config.num_hidden_layers
        self.layer_types = getattr(self._config, "layer_types", None) or all_full
        self._keys_and_values: list[tuple[Tensor, Tensor]] = []

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: dict[str, Any],
    ) -> Tensor:
        """The tensors are `[1, heads, 1, head_size]`."""
        if options.get("s_aux") is not None:
            raise unsupported(self._model, "it has attention sinks")
        is_causal = getattr(module, "is_causal", True)
        is_extra = len(self.attentions) == len(self.layer_types)
        if not is_causal or is_extra or value.shape != key.shape:
            reason = "its attention is not plain causal attention"
            raise unsupported(self._model, reason)

        head_size = query.shape[-1]
        attention = Attention(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            head_size=head_size,
            scale=options.get("scaling") or head_size**-0.5,
            window=self._window(options),
            soft_cap=options.get("softcap") or 0.0,
        )
        self.cache_needs.append(self._cache_need(attention, key, value))
        self.attentions.append(attention)
        self._keys_and_values.append((key, value))
        return query.transpose(1, 2)

    def _window(self, options: dict[str, Any]) -> int:
        mask = options["attention_mask"]
        if mask is not None and not hasattr(mask, "window"):
            raise unsupported(self._model, "it makes an attention mask of its own")
        window = getattr(mask, "window", None) or options.get("sliding_window")
        if not window and self.layer_types[len(self.attentions)] == "sliding_attention":
            window = self._config.sliding_window
        return window or 0

    def _cache_need(
        self, attention: Attention, key: Tensor, value: Tensor
    ) -> CacheNeed:
        """A layer that shares its cache, as in Gemma 4, gets the very same tensors."""
        for layer, (earlier_key, earlier_value) in enumerate(self._keys_and_values):
            has_same_window = self.attentions[layer].window == attention.window
            if key is earlier_key and value is earlier_value and has_same_window:
                return SharedWith(layer)
        return need_of(attention)


def hook_attention(model: PreTrainedModel) -> AttentionProbe:
    """Installs the hook, and refuses a model whose attention the kernels cannot apply.

    From then on the model's `forward` needs a `paged_attention` argument, which is
    called as the probe is.
    """
    probe = AttentionProbe(model)
    has_other_layers = bool(set(probe.layer_types) - _PLAIN_LAYER_TYPES)
    if has_other_layers or not model.is_backend_compatible():
        raise unsupported(model, "it has layers other than plain attention")

    AttentionInterface.register("typica_probe", _hook_with_mask)
    AttentionMaskInterface.register("typica_probe", _labelled_mask)
    model.set_attn_implementation("typica_probe")
    one_token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    try:
        model(one_token, use_cache=False, paged_attention=probe)
    except (KeyError, TypeError) as error:
        raise unsupported(model, "it passes no options to its attention") from error
    if len(probe.attentions) != len(probe.layer_types):
        raise unsupported(model, "it has layers other than plain attention")

    # No mask function has this name, so a real step builds no mask.
    AttentionInterface.register("typica", _hook)
    model.set_attn_implementation("typica")
    return probe


def _hook(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    **options: Any,
) -> Any:
    return options["paged_attention"](module, query, key, value, options), None


def _hook_with_mask(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> Any:
    return _hook(module, query, key, value, attention_mask=attention_mask, **options)


def _labelled_mask(*, local_size: int | None = None, **_: Any) -> Tensor:
    """Labels one token's mask with its window, which some models state nowhere else."""
    mask: Any = torch.zeros(1, 1, 1, 1)
    mask.window = local_size
    return mask
