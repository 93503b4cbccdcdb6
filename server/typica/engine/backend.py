"""Chooses the kernels that will serve, and puts plain torch in place of what does not work here."""

import logging

import torch

from typica.engine.config import EngineConfig
from typica.errors import TypicaError
from typica.kernels.check import Workload, check_kernels, small_workload
from typica.kernels.devices import DeviceChoice, choose_kernels
from typica.kernels.reference import PRIMITIVES, Kernels

logger = logging.getLogger(__name__)

_PLEASE_REPORT = "Please report it, with the output of `typica doctor`."


class Backend:
    """The kernels, and a record of each part that has fallen back to something slower."""

    def __init__(
        self,
        config: EngineConfig,
        choice: DeviceChoice,
        dtype: torch.dtype,
        max_sequences: int,
    ) -> None:
        self.fallbacks: dict[
            str, str
        ] = {}  # the reason for each primitive, "graphs" or "device"
        self._wants_graphs = config.graphs
        if choice.why_no_gpu:
            self.fallbacks["device"] = choice.why_no_gpu
            logger.warning(
                "This host has a GPU, but the model will run on the CPU. %s",
                choice.why_no_gpu,
            )

        def new_kernels(*, tuned: bool, quantize: bool) -> Kernels:
            return choose_kernels(
                choice.device,
                dtype,
                tuned=tuned,
                quantize=quantize,
                max_sequences=max_sequences,
            )

        tuned = config.kernels == "tuned"
        quantize = config.quantization == "int8"
        reason = choice.why_no_triton
        if tuned and choice.device.type == "cpu":
            # They lay out weights and caches in their own way, so they stand or fall together, and early.
            reason = _first_failure(new_kernels(tuned=True, quantize=False))
            if reason and quantize:
                raise TypicaError(
                    f"{reason} Start without --quantization, which needs those kernels."
                )
        if reason:
            self.fallbacks |= dict.fromkeys([*PRIMITIVES, "graphs"], reason)
            logger.warning(
                "Everything will run in plain torch, which is right but slow. %s",
                reason,
            )
        self.kernels = new_kernels(tuned=tuned and not reason, quantize=quantize)

    @property
    def replays(self) -> bool:
        return self._wants_graphs and "graphs" not in self.fallbacks

    def prove(self, workload: Workload) -> None:
        """Checks a GPU's kernels on the model's own shapes, and replaces each one that fails."""
        if self.kernels.name != "cuda":
            return
        for primitive, failure in check_kernels(self.kernels, workload).items():
            self.kernels.use_plain_form(primitive)
            self.fallbacks[primitive] = f"{failure} {_PLEASE_REPORT}"
            logger.warning(
                "`%s` will run in plain torch, which is slower. %s",
                primitive,
                self.fallbacks[primitive],
            )
        if "attend" in self.fallbacks and self.replays:
            self.give_up_graphs(
                "The plain form of `attend` waits for the device, which no graph can."
            )

    def give_up_graphs(self, reason: str) -> None:
        self.fallbacks["graphs"] = reason
        logger.warning("Steps will run without graphs, which is slower. %s", reason)


def _first_failure(kernels: Kernels) -> str | None:
    if kernels.name == "reference":
        return None
    failures = check_kernels(kernels, small_workload(kernels))
    return next((f"{failure} {_PLEASE_REPORT}" for failure in failures.values()), None)
