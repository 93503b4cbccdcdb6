"""Decides how large the context and the KV cache are."""

import logging
from collections.abc import Callable
from functools import partial

from transformers import PreTrainedConfig

from typica.engine.config import EngineConfig
from typica.engine.loop import Capacity, Engine
from typica.engine.trials import run_largest_steps
from typica.errors import TypicaError
from typica.kernels import devices
from typica.kernels.operands import BLOCK_SIZE
from typica.model.decoder import Decoder

logger = logging.getLogger(__name__)

_GB = 2**30
_DEFAULT_CACHE_SIZE = 4 * _GB  # where memory is shared with the rest of the system
_GRAPH_RESERVE = (
    384 * 2**20
)  # their shared scratch memory, and what the driver keeps for each
_ASSUMED_CONTEXT = 4096  # for a config that names none


def wished_capacity(
    config: EngineConfig, checkpoint: PreTrainedConfig, *, is_cpu: bool
) -> Capacity:
    """What the settings and the model ask for, before memory is known. It has no blocks."""
    longest = getattr(checkpoint, "max_position_embeddings", None)
    if longest and config.max_model_len and config.max_model_len > longest:
        raise TypicaError(
            f"{config.model} has a context of {longest} tokens: lower --max-model-len to that."
        )
    context = config.max_model_len or longest or _ASSUMED_CONTEXT
    max_sequences = config.max_num_seqs or (64 if is_cpu else 256)
    max_tokens = config.max_step_tokens or (256 if is_cpu else 2048)
    return Capacity(0, context, max_sequences, max(max_tokens, max_sequences))


def fit_to_memory(
    wished: Capacity,
    config: EngineConfig,
    decoder: Decoder,
    new_engine: Callable[..., Engine],
) -> Capacity:
    """Sizes the cache. The context never exceeds it, or a request could preempt itself for ever."""
    kernels = decoder.kernels
    device = kernels.device
    block_bytes = sum(
        part.nbytes
        for cache in kernels.new_caches(decoder.attentions, 1)
        for part in cache
    )
    devices.release_reserve(device)
    if config.kv_cache_gb:
        size = int(config.kv_cache_gb * _GB)
        remedy = "raise --kv-cache-gb"
        if size > (spare := devices.spare_memory(device)):
            raise TypicaError(
                f"Only {spare / _GB:.1f} GB is free for the KV cache: lower --kv-cache-gb."
            )
    elif device.type == "cuda":
        run_largest_steps(
            wished, partial(new_engine, is_trial=True)
        )  # torch keeps what they took in reserve
        size = (
            devices.spare_memory(device, config.gpu_memory_utilization) - _GRAPH_RESERVE
        )
        remedy = "raise --gpu-memory-utilization, or lower --max-step-tokens"
        devices.release_reserve(device)
    else:
        size = min(_DEFAULT_CACHE_SIZE, devices.spare_memory(device) // 2)
        remedy = "set --kv-cache-gb"

    blocks = size // block_bytes
    tokens = max(0, blocks) * BLOCK_SIZE
    if tokens < (config.max_model_len or BLOCK_SIZE):
        raise TypicaError(
            f"The KV cache would hold only {tokens} tokens: {remedy}, or lower --max-model-len."
        )
    if tokens < wished.context:
        logger.info(
            "The KV cache limits the context to %d tokens; for more, %s", tokens, remedy
        )
    return wished._replace(blocks=blocks, context=min(wished.context, tokens))
