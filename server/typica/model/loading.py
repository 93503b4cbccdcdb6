"""Loads a checkpoint: fused if its family is known, or else through the fallback."""

from typica.kernels.interface import Kernels
from typica.load_errors import explained_failures
from typica.model.builder import DecoderBuilder
from typica.model.checkpoint import Checkpoint
from typica.model.decoder import Decoder
from typica.model.description import ModelDescription
from typica.model.families import describe
from typica.model.gguf.layout import as_stored
from typica.model.gguf.tensors import GgufTensors, RandomGgufTensors
from typica.model.refusals import require_room
from typica.model.tensor_sources import RandomTensors, StoredTensors, TensorSource


def load_decoder(
    checkpoint: Checkpoint, kernels: Kernels, context: int, *, to_int8: bool = False
) -> Decoder:
    """Calls no primitive, since they may not have been checked yet."""
    description = describe(checkpoint.config)
    if description is None:
        return _load_fallback(checkpoint, kernels)

    with explained_failures(checkpoint.name):
        if checkpoint.gguf:
            description = as_stored(description, checkpoint.gguf)
        source = _tensor_source(checkpoint, description)
        file_size = source.file_size if isinstance(source, GgufTensors) else None
        size = source.size(kernels.dtype)
        require_room(checkpoint.name, size, kernels.device, file_size)
        builder = DecoderBuilder(description, source, kernels, context, to_int8=to_int8)
        return builder.build()


def _tensor_source(
    checkpoint: Checkpoint, description: ModelDescription
) -> TensorSource:
    gguf = checkpoint.gguf
    if checkpoint.is_dummy:
        random = RandomTensors(checkpoint, description)
        return RandomGgufTensors(gguf, description, random) if gguf else random
    if gguf:
        return GgufTensors(gguf, description)
    return StoredTensors(checkpoint, description)


def _load_fallback(checkpoint: Checkpoint, kernels: Kernels) -> Decoder:
    # Importing transformers' models takes seconds, which a fused model is spared.
    from typica.model.fallback.decoder import FallbackDecoder
    from typica.model.fallback.loading import load_model

    model = load_model(checkpoint, kernels.device, kernels.dtype)
    return FallbackDecoder(model, kernels)
