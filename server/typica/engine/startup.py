"""Builds an engine: loads the model, checks the kernels, sizes the cache, warms up."""

import gc
import logging
from functools import partial

from transformers import PreTrainedTokenizerFast

from typica.engine.config import EngineConfig
from typica.engine.engine import Engine
from typica.engine.kernel_choice import KernelChoice
from typica.engine.sizing import fit_to_memory, wished_capacity
from typica.engine.trials import warm_up
from typica.errors import TypicaError, first_line
from typica.kernels import devices
from typica.kernels.device_memory import release_reserve
from typica.load_errors import explained_lack_of_memory
from typica.model.capacity import Capacity
from typica.model.checkpoint import Checkpoint
from typica.model.executor import Executor
from typica.model.families import describe
from typica.model.loading import load_decoder
from typica.sampling.state import SpecialIds
from typica.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def find_device(config: EngineConfig) -> devices.DeviceChoice:
    """Raises if the device that was asked for cannot work. It downloads nothing."""
    return devices.choose_device(config.device, tuned=config.kernels == "tuned")


def start_engine(
    config: EngineConfig,
    tokenizer: PreTrainedTokenizerFast,
    device_choice: devices.DeviceChoice | None = None,
) -> Engine:
    """Pass `device_choice` if `find_device` has been called already."""
    device_choice = device_choice or find_device(config)
    device = device_choice.device
    checkpoint = Checkpoint.open(config.model, is_dummy=config.load_format == "dummy")
    _require_quantizable(config, checkpoint)
    wished = wished_capacity(config, checkpoint.config, is_cpu=device.type == "cpu")
    dtype = devices.choose_dtype(config.dtype, checkpoint.config.dtype, device)
    logger.info(
        "Loading onto %s in %s; the first start on a machine also compiles the kernels",
        device,
        str(dtype).removeprefix("torch."),
    )
    choice = KernelChoice(config, device_choice, dtype, wished.max_sequences)

    with explained_lack_of_memory(config.model):
        to_int8 = config.quantization == "int8"
        decoder = load_decoder(
            checkpoint, choice.kernels, wished.context, to_int8=to_int8
        )
        if config.kv_cache_dtype == "int8":
            decoder = decoder.with_int8_cache()
        if not decoder.replayable:
            gc.collect()  # what transformers left must go before memory is measured
        choice.check_on(decoder.workload)
        decoder.verify()
        vocabulary = Vocabulary(tokenizer)
        special_ids = SpecialIds.within(
            decoder.vocab_size,
            end_ids=[*checkpoint.end_ids, tokenizer.eos_token_id],
            special=vocabulary.special_ids,
            newline=vocabulary.last_token_of("\n"),
        )

        def new_engine(capacity: Capacity, *, is_trial: bool) -> Engine:
            replay = choice.replays and not is_trial
            executor = Executor(decoder, capacity, replay=replay, is_trial=is_trial)
            overlap = devices.is_asynchronous(device)
            return Engine(executor, vocabulary, special_ids, overlap=overlap)

        new_trial_engine = partial(new_engine, is_trial=True)
        capacity = fit_to_memory(wished, config, decoder, new_trial_engine)
        engine = new_engine(capacity, is_trial=False)
        _capture_graphs(engine.executor, choice)
        warm_up(engine)
    engine.fallbacks = choice.fallbacks
    return engine


def _require_quantizable(config: EngineConfig, checkpoint: Checkpoint) -> None:
    if config.quantization != "none" and describe(checkpoint.config) is None:
        raise TypicaError(
            f"--quantization {config.quantization} needs a fused architecture, and "
            f"{checkpoint.config.model_type} runs unfused: start without it, or choose "
            "a model from docs/models.md."
        )


def _capture_graphs(executor: Executor, choice: KernelChoice) -> None:
    try:
        executor.capture_graphs()
    except RuntimeError as error:
        choice.give_up_graphs(
            f"A graph failed ({first_line(error)}). If memory ran out, lower "
            "--gpu-memory-utilization or --kv-cache-gb; otherwise please report it."
        )
    else:
        # After a failed capture, torch's allocator may believe that the capture is
        # still under way, and refuse this.
        release_reserve(choice.kernels.device)
