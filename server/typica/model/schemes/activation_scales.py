"""Leaves out the scales of activations, since Typica quantizes only weights."""

import logging
from collections.abc import Set

logger = logging.getLogger(__name__)

# They say how to round a module's inputs or outputs, or attention's keys and values.
# Without that rounding, a model is only nearer to its original.
_NAMES = {
    "activation_scale",
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "q_scale",
    "q_zero_point",
    "k_scale",
    "k_zero_point",
    "v_scale",
    "v_zero_point",
    "kv_scale",
    "prob_scale",
}


def without_activation_scales(keys: Set[str]) -> Set[str]:
    """Returns the other keys, and says in the log how many were left out."""
    scales = {key for key in keys if key.rpartition(".")[2] in _NAMES}
    if scales:
        message = "Left out %d scales of activations, such as %s, to run weight-only"
        logger.info(message, len(scales), min(scales))
    return keys - scales
