"""Chooses the kernels that serve, and puts plain torch in place of any that fail."""

import logging
from dataclasses import replace
from functools import partial

import torch

from typica.engine.config import EngineConfig
from typica.kernels.check import Workload, check_kernels, small_workload
from typica.kernels.devices import DeviceChoice, choose_kernels
from typica.kernels.interface import PRIMITIVES, Kernels
from typica.kernels.reference import use_plain_form

logger = logging.getLogger(__name__)

_PLEASE_REPORT = "Please report it, with the output of `typica doctor`."


class KernelChoice:
    """Holds the kernels, and records each part that fell back to something slower."""

    def __init__(
        self,
        config: EngineConfig,
        choice: DeviceChoice,
        dtype: torch.dtype,
        max_sequences: int,
    ) -> None:
        # The reason for each primitive that was replaced, or for "graphs" or "device".
        self.fallbacks: dict[str, str] = {}
        self._wants_graphs = config.graphs
        if choice.why_no_gpu:
            self.fallbacks["device"] = choice.why_no_gpu
            message = "This host has a GPU, but the model will run on the CPU. %s"
            logger.warning(message, choice.why_no_gpu)

        new_kernels = partial(
            choose_kernels,
            choice.device,
            dtype,
            max_sequences=max_sequences,
            rounds_activations=config.dtype != "float32",
        )
        tuned = config.kernels == "tuned"
        why_not_tuned = choice.why_no_triton
        if tuned and choice.device.type == "cpu":
            # The CPU's kernels have layouts of their own. So they stand or fall
            # together, and must be checked before any weight is packed.
            why_not_tuned = _first_failure(new_kernels(tuned=True), config)
        if why_not_tuned:
            tuned = False
            self.fallbacks |= dict.fromkeys([*PRIMITIVES, "graphs"], why_not_tuned)
            message = "Everything will run in plain torch, which is right but slow. %s"
            logger.warning(message, why_not_tuned)
        self.kernels = new_kernels(tuned=tuned)

    @property
    def replays(self) -> bool:
        return self._wants_graphs and "graphs" not in self.fallbacks

    def check_on(self, workload: Workload) -> None:
        """Checks a GPU's kernels on the model's shapes, and replaces any that fail."""
        if self.kernels.name != "cuda":
            return
        for primitive, failure in check_kernels(self.kernels, workload).items():
            use_plain_form(self.kernels, primitive)
            reason = f"{failure} {_PLEASE_REPORT}"
            self.fallbacks[primitive] = reason
            message = "`%s` will run in plain torch, which is slower. %s"
            logger.warning(message, primitive, reason)
        if "attend" in self.fallbacks and self.replays:
            self.give_up_graphs(
                "The plain form of `attend` waits for the device, which no graph can."
            )

    def give_up_graphs(self, reason: str) -> None:
        self.fallbacks["graphs"] = reason
        logger.warning("Steps will run without graphs, which is slower. %s", reason)


def _first_failure(kernels: Kernels, config: EngineConfig) -> str | None:
    if kernels.name == "reference":
        return None
    workload = small_workload(kernels)
    if config.kv_cache_dtype == "int8":
        attentions = [replace(layer, int8_cache=True) for layer in workload.attentions]
        workload = replace(workload, attentions=attentions)
    for failure in check_kernels(kernels, workload).values():
        return f"{failure} {_PLEASE_REPORT}"
    return None
