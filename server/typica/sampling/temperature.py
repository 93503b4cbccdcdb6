"""Temperature, fixed or dynamic."""

from dataclasses import dataclass

import torch
from torch import Tensor

from typica.sampling.params import SamplingParams
from typica.sampling.stage import Stage
from typica.sampling.state import SamplingState

_COLDEST = 1e-10  # as good as greedy, and dividing by it cannot overflow


@dataclass
class Temperature(Stage):
    """Divides the logits by the temperature.

    Where it is a sequence's last stage, the draw divides instead, which costs nothing.
    """

    temperature: Tensor
    dynatemp_min: Tensor
    dynatemp_max: Tensor
    dynatemp_exponent: Tensor

    @classmethod
    def is_on(cls, state: SamplingState) -> bool:
        return state.params.temperature != 1 or state.params.dynamic_temperature

    def __post_init__(self) -> None:
        is_dynamic = self.members.where(_is_dynamic)
        self._is_dynamic = self.context.upload(is_dynamic) if is_dynamic.any() else None

    def apply(self, logits: Tensor) -> None:
        temperature = self.of_rows(logits).clamp(min=_COLDEST)[:, None]
        # Taking the peak off first keeps a cold row finite.
        peak = torch.where(temperature == 1, 0.0, logits.amax(-1, keepdim=True))
        logits.sub_(peak).div_(temperature)

    def of_rows(self, logits: Tensor) -> Tensor:
        """Returns each row's temperature."""
        if self._is_dynamic is None:
            return self.temperature
        return torch.where(self._is_dynamic, self._dynamic(logits), self.temperature)

    def _dynamic(self, logits: Tensor) -> Tensor:
        """By kalomaze: the nearer the entropy is to its maximum, the hotter."""
        stats = self.kernels.row_stats(logits, counts=True)
        max_entropy = stats.alive.clamp(min=2).log()
        share = (stats.entropy / max_entropy).clamp(0, 1).nan_to_num()
        heat = share**self.dynatemp_exponent
        return torch.lerp(self.dynatemp_min, self.dynatemp_max, heat)


def _is_dynamic(params: SamplingParams) -> bool:
    return params.dynamic_temperature and not params.is_greedy
