"""Temperature and the filters: the rules that read a row's whole distribution, in their order.

A rule runs on all rows at once, on the device, and leaves alone the rows where it is off. It masks
in place, so the next one sees only the survivors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from typica.kernels.operands import Band
from typica.kernels.reference import Kernels
from typica.sampling.params import OFF, SamplingParams

_COLDEST = 1e-10  # as good as greedy, and dividing by it cannot overflow

# A token this far below the likeliest has been removed in effect, by a bias or a penalty.
_NEGLIGIBLE_NATS = 80


@dataclass
class Rows:
    kernels: Kernels
    logits: Tensor  # [rows, vocab]
    settings: dict[str, Tensor]  # [rows] for each of `settings_of`
    xtc_coins: Tensor  # [rows], uniform in [0, 1)
    special: Tensor  # [vocab], uint8
    ends_line: Tensor  # the ids of newline and end of sequence


def drop_negligible(rows: Rows) -> None:
    """For the rules that count every token alike, however unlikely it is."""
    floor = rows.kernels.row_stats(rows.logits).peak - _NEGLIGIBLE_NATS
    _keep_from(rows, torch.where(rows.settings["counts_tokens"] > 0, floor, -math.inf))


def top_n_sigma(rows: Rows) -> None:
    stats, n = (
        rows.kernels.row_stats(rows.logits, counts=True),
        rows.settings["top_n_sigma"],
    )
    _keep_from(rows, torch.where(n > 0, stats.peak - n * stats.spread, -math.inf))


def top_k(rows: Rows) -> None:
    rows.kernels.keep_band(
        rows.logits,
        Band(rows.kernels.row_stats(rows.logits).peak, rows.settings["top_k"]),
    )


def top_p(rows: Rows) -> None:
    stats = rows.kernels.row_stats(rows.logits)
    rows.kernels.keep_band(
        rows.logits, Band(stats.peak, rows.settings["top_p"], stats.log_total)
    )


def top_a(rows: Rows) -> None:
    stats = rows.kernels.row_stats(rows.logits)
    _keep_from(
        rows,
        stats.peak
        + (rows.settings["top_a"].log() + stats.peak - stats.log_total).clamp(max=0),
    )


def min_p(rows: Rows) -> None:
    _keep_from(
        rows, rows.kernels.row_stats(rows.logits).peak + rows.settings["min_p"].log()
    )


def typical(rows: Rows) -> None:
    """A token's deviation is `mean - logit`, so the typical set is a band of logits around the mean."""
    stats, settings = rows.kernels.row_stats(rows.logits), rows.settings
    band = Band(
        centre=stats.mean - settings["typical_p_delta"],
        target=settings["typical_p"],
        log_total=stats.log_total,
        upper_scale=settings["typical_p_lambda"],
        unscaled=rows.special,
        extra_from=torch.addcmul(
            stats.mean, settings["typical_p_sigma"], stats.mean - stats.peak
        ),
        extra_below=stats.mean,
    )
    rows.kernels.keep_band(rows.logits, band)


def xtc(rows: Rows) -> None:
    """Exclude Top Choices, by p-e-w. It stands aside if it would remove a newline or the reply's end."""
    threshold = (
        rows.kernels.row_stats(rows.logits).log_total
        + rows.settings["xtc_threshold"].log()
    )
    top_choices = rows.logits.clone()
    _keep_from(replace(rows, logits=top_choices), threshold)
    least = top_choices.nan_to_num_(neginf=math.inf).amin(-1)
    spared = (rows.logits[:, rows.ends_line] > least[:, None]).any(-1)
    ceiling = torch.where(
        (rows.xtc_coins < rows.settings["xtc_probability"]) & ~spared, least, math.inf
    )
    rows.kernels.keep_between(rows.logits, torch.full_like(ceiling, -math.inf), ceiling)


def _keep_from(rows: Rows, floor: Tensor) -> None:
    rows.kernels.keep_between(rows.logits, floor, torch.full_like(floor, math.inf))


def _dynamic_temperature(rows: Rows, when: str) -> None:
    """By kalomaze: the nearer the entropy is to its maximum, the hotter."""
    stats, settings = rows.kernels.row_stats(rows.logits, counts=True), rows.settings
    share = (stats.entropy / stats.alive.clamp(min=2).log()).clamp(0, 1).nan_to_num()
    dynamic = torch.lerp(
        settings["dynatemp_min"],
        settings["dynatemp_max"],
        share ** settings["dynatemp_exponent"],
    )
    settings[f"{when}_temperature"] = torch.where(
        settings[f"{when}_dynamic"] > 0, dynamic, settings[f"{when}_temperature"]
    )


def early_temperature(rows: Rows) -> None:
    temperature = rows.settings["early_temperature"].clamp(min=_COLDEST)[:, None]
    peak = torch.where(temperature == 1, 0.0, rows.logits.amax(-1, keepdim=True))
    rows.logits.sub_(peak).div_(temperature)


Stage = Callable[[Rows], None]

_FILTERS: dict[str, Stage] = {
    "top_n_sigma": top_n_sigma,
    "top_k": top_k,
    "top_p": top_p,
    "top_a": top_a,
    "min_p": min_p,
    "typical_p": typical,
    "xtc_probability": xtc,
}

# Each stage runs when the setting that it is listed under is not off in some row. The draw itself
# applies the late temperature.
STAGES: dict[str, Stage] = {
    "counts_tokens": drop_negligible,
    "early_dynamic": partial(_dynamic_temperature, when="early"),
    "is_tempered_early": early_temperature,
    **_FILTERS,
    "late_dynamic": partial(_dynamic_temperature, when="late"),
}

_NUMERIC_FIELDS = [name for name, off in OFF.items() if isinstance(off, int | float)]


def settings_of(params: SamplingParams) -> dict[str, float]:
    """A row's numbers: each numeric field, and where its temperature applies."""
    source = OFF if params.temperature == 0 else params.__dict__
    settings = {name: float(source[name]) for name in _NUMERIC_FIELDS}
    # With no filter between them the two places are the same, and the late one is free.
    is_early = not params.temperature_last and any(
        settings[name] != OFF[name] for name in _FILTERS
    )
    is_dynamic = bool(settings["dynamic_temperature"])
    return settings | {
        "early_temperature": params.temperature if is_early else 1.0,
        "late_temperature": 1.0 if is_early else params.temperature,
        "counts_tokens": is_dynamic or settings["top_n_sigma"] > 0,
        "is_greedy": params.temperature == 0,
        "early_dynamic": is_dynamic and is_early,
        "late_dynamic": is_dynamic and not is_early,
        "is_tempered_early": is_early and (is_dynamic or params.temperature != 1),
    }
