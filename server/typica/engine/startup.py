"""Builds an engine from its settings: loads the model, checks the kernels, sizes the cache, warms up."""

import gc
import logging
from functools import partial

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from typica.engine.backend import Backend
from typica.engine.config import EngineConfig
from typica.engine.loop import Engine
from typica.engine.sizing import fit_to_memory, wished_capacity
from typica.engine.trials import warm_up
from typica.errors import TypicaError, first_line
from typica.kernels import devices
from typica.kernels.reference import Kernels
from typica.load_errors import explained_lack_of_memory
from typica.model.checkpoint import end_of_sequence_ids, load_config, load_model
from typica.model.decoder import Decoder
from typica.model.fusing import can_fuse, fuse
from typica.model.hook import hook_attention
from typica.model.stock import StockDecoder
from typica.sampling.state import SpecialIds
from typica.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def find_device(config: EngineConfig) -> devices.DeviceChoice:
    """Raises if the device that was asked for cannot work. It downloads nothing."""
    return devices.choose_device(config.device, tuned=config.kernels == "tuned")


def start_engine(config: EngineConfig, tokenizer: PreTrainedTokenizerFast) -> Engine:
    choice = find_device(config)
    device = choice.device
    checkpoint = load_config(config.model)
    wished = wished_capacity(
        config, checkpoint.get_text_config(), is_cpu=device.type == "cpu"
    )
    dtype = devices.choose_dtype(config.dtype, checkpoint.dtype, device)
    logger.info(
        "Loading onto %s in %s; the first start on a machine also compiles the kernels",
        device,
        str(dtype).removeprefix("torch."),
    )
    backend = Backend(config, choice, dtype, wished.max_sequences)
    model = load_model(
        config.model, checkpoint, device, dtype, dummy=config.load_format == "dummy"
    )
    if config.quantization != "none" and not can_fuse(model):
        raise TypicaError(
            f"--quantization {config.quantization} needs a fused architecture, and {type(model).__name__} "
            "runs unfused: start without it, or choose a model from docs/models.md."
        )
    end_ids = end_of_sequence_ids(model) | {tokenizer.eos_token_id}
    vocabulary = Vocabulary(tokenizer)
    with explained_lack_of_memory(config.model):
        decoder = build_decoder(model, backend.kernels, wished.context)
        del model
        gc.collect()  # the checkpoint's memory must be free before the rest is measured
        backend.prove(decoder.workload)
        decoder.verify()

        newline = vocabulary.last_token_of("\n")
        notable = SpecialIds.within(
            decoder.vocab_size, end_ids, vocabulary.special_ids, newline
        )
        new_engine = partial(
            Engine, decoder, vocabulary, notable, overlap=devices.runs_ahead(device)
        )
        engine = new_engine(
            fit_to_memory(wished, config, decoder, new_engine), replay=backend.replays
        )
        _capture_graphs(engine, backend)
        warm_up(engine)
    engine.fallbacks = backend.fallbacks
    return engine


def build_decoder(model: PreTrainedModel, kernels: Kernels, context: int) -> Decoder:
    """Takes `model` over. It calls no primitive, since they may not have been checked yet."""
    model.requires_grad_(False)
    if can_fuse(model):
        return fuse(model, hook_attention(model), kernels, context)
    return StockDecoder(model, kernels)


def _capture_graphs(engine: Engine, backend: Backend) -> None:
    try:
        engine.capture_graphs()
    except RuntimeError as error:
        backend.give_up_graphs(
            f"A graph failed ({first_line(error)}). If memory ran out, lower --gpu-memory-utilization or "
            "--kv-cache-gb; otherwise please report it."
        )
    else:  # after a failed capture, torch's allocator may believe that it is still under way, and refuse this
        devices.release_reserve(backend.kernels.device)
