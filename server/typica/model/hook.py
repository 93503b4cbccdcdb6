"""Takes the place of a transformers model's attention, and learns what each layer asks of it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from typica.errors import TypicaError
from typica.kernels.operands import Attention


def _hook(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    **options: Any,
) -> Any:
    """Passes the call on to the `paged_attention` that was given to the model's `forward`."""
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
    """The mask of one token, labelled with its window. Some models state their window nowhere else."""
    mask: Any = torch.zeros(1, 1, 1, 1)
    mask.window = local_size
    return mask


def unsupported(model: PreTrainedModel, reason: str) -> TypicaError:
    return TypicaError(
        f"The architecture {type(model).__name__} is not supported ({reason}): "
        "choose one from docs/models.md."
    )


def hook_attention(model: PreTrainedModel) -> list[Attention]:
    """Installs the hook, and runs one token to see each layer's attention. Refuses what we cannot apply."""
    config = model.config.get_text_config()
    layer_types = (
        getattr(config, "layer_types", None)
        or ["full_attention"] * config.num_hidden_layers
    )
    if not model.is_backend_compatible() or set(layer_types) - {
        "full_attention",
        "sliding_attention",
    }:
        raise unsupported(model, "it has layers other than plain attention")
    layers: list[Attention] = []

    def observe(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: dict[str, Any],
    ) -> Tensor:
        if options.get("s_aux") is not None:
            raise unsupported(model, "it has attention sinks")
        if (
            not getattr(module, "is_causal", True)
            or value.shape != key.shape
            or len(layers) == len(layer_types)
        ):
            raise unsupported(model, "its attention is not plain causal attention")
        _, heads, _, head_size = query.shape
        mask = options["attention_mask"]
        if mask is not None and not hasattr(mask, "window"):
            raise unsupported(model, "it makes an attention mask of its own")
        window = getattr(mask, "window", None) or options.get("sliding_window")
        if not window and layer_types[len(layers)] == "sliding_attention":
            window = config.sliding_window
        layers.append(
            Attention(
                heads=heads,
                kv_heads=key.shape[1],
                head_size=head_size,
                scale=options.get("scaling") or head_size**-0.5,
                window=window or 0,
                soft_cap=options.get("softcap") or 0.0,
            )
        )
        return query.transpose(1, 2)

    AttentionInterface.register("typica_probe", _hook_with_mask)
    AttentionMaskInterface.register("typica_probe", _labelled_mask)
    model.set_attn_implementation("typica_probe")
    try:
        model(
            torch.zeros(1, 1, dtype=torch.long, device=model.device),
            use_cache=False,
            paged_attention=observe,
        )
    except (KeyError, TypeError) as error:
        raise unsupported(model, "it passes no options to its attention") from error
    if len(layers) != len(layer_types):
        raise unsupported(model, "it has layers other than plain attention")
    # No mask function has this name, so a real step builds no mask.
    AttentionInterface.register("typica", _hook)
    model.set_attn_implementation("typica")
    return layers
