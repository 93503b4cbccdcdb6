"""Decides how large the context and the KV cache are."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from transformers import PreTrainedConfig

from typica.engine.config import EngineConfig
from typica.engine.engine import Engine
from typica.engine.trials import run_largest_steps
from typica.errors import TypicaError
from typica.kernels.device_memory import GB, release_reserve, spare_memory
from typica.kernels.operands import BLOCK_SIZE
from typica.model.capacity import Capacity
from typica.model.decoder import Decoder
from typica.model.executor import plan_cache

logger = logging.getLogger(__name__)

_DEFAULT_CACHE_BYTES = 4 * GB  # where memory is shared with the rest of the system
# This is for the graphs' shared scratch memory, and what the driver keeps for each.
_GRAPH_RESERVE_BYTES = 384 * 2**20
_ASSUMED_CONTEXT = 4096  # for a config that names none


class _CacheBudget(NamedTuple):
    size: int  # in bytes
    remedy: str  # how to get more


def wished_capacity(
    config: EngineConfig, model_config: PreTrainedConfig, *, is_cpu: bool
) -> Capacity:
    """Returns what the settings ask for. It has no blocks yet."""
    longest = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    if longest and config.max_model_len and config.max_model_len > longest:
        raise TypicaError(
            f"{config.model} has a context of {longest} tokens: lower --max-model-len "
            "to that."
        )
    max_sequences = config.max_num_seqs or (64 if is_cpu else 256)
    max_step_tokens = config.max_step_tokens or (256 if is_cpu else 2048)
    return Capacity(
        blocks=0,
        context=config.max_model_len or longest or _ASSUMED_CONTEXT,
        max_sequences=max_sequences,
        max_step_tokens=max(max_step_tokens, max_sequences),
    )


def fit_to_memory(
    wished: Capacity,
    config: EngineConfig,
    decoder: Decoder,
    new_trial_engine: Callable[[Capacity], Engine],
) -> Capacity:
    """Sizes the KV cache, and shortens the context until one sequence can fill it.

    With a longer context, a request could preempt itself for ever.
    """
    release_reserve(decoder.kernels.device)
    budget = _cache_budget(wished, config, decoder, new_trial_engine)

    def with_context(context: int) -> Capacity:
        capacity = wished._replace(context=context)
        block_bytes = plan_cache(decoder, capacity).block_bytes(decoder.kernels)
        return capacity._replace(blocks=budget.size // block_bytes)

    def blocks_lacking(context: int) -> int:
        capacity = with_context(context)
        layout = plan_cache(decoder, capacity)
        return layout.most_blocks(context, capacity.max_step_tokens) - capacity.blocks

    context = wished.context
    if blocks_lacking(context) > 0:
        context = bisect_right(range(1, context), 0, key=blocks_lacking)
        if context < (config.max_model_len or BLOCK_SIZE):
            raise TypicaError(
                f"The KV cache would hold only {context} tokens: {budget.remedy}, or "
                "lower --max-model-len."
            )
        message = "The KV cache limits the context to %d tokens; for more, %s"
        logger.info(message, context, budget.remedy)
    return with_context(context)


def _cache_budget(
    wished: Capacity,
    config: EngineConfig,
    decoder: Decoder,
    new_trial_engine: Callable[[Capacity], Engine],
) -> _CacheBudget:
    device = decoder.kernels.device
    if config.kv_cache_gb:
        size = int(config.kv_cache_gb * GB)
        spare = spare_memory(device)
        if size > spare:
            raise TypicaError(
                f"Only {spare / GB:.1f} GB is free for the KV cache: "
                "lower --kv-cache-gb."
            )
        return _CacheBudget(size, "raise --kv-cache-gb")
    if device.type == "cuda":
        # torch keeps what these steps took in its reserve, so it counts as used.
        run_largest_steps(wished, plan_cache(decoder, wished), new_trial_engine)
        spare = spare_memory(device, config.gpu_memory_utilization)
        release_reserve(device)
        remedy = "raise --gpu-memory-utilization, or lower --max-step-tokens"
        return _CacheBudget(spare - _GRAPH_RESERVE_BYTES, remedy)
    size = min(_DEFAULT_CACHE_BYTES, spare_memory(device) // 2)
    return _CacheBudget(size, "set --kv-cache-gb")
