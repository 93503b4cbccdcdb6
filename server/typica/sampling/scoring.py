"""Computes scores on the device, and unpacks them once they reach the host."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from typica.kernels.reference import Kernels
from typica.kernels.transfer import Download
from typica.sampling.logprobs import Distribution, Kept, LogprobOptions, Score

_GROUP = 64
_LEAST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI's API reports this in its place


class Scoring:
    """The scores of one token for each row of `raw`. `filtered` is what the tokens were drawn from."""

    def __init__(
        self,
        kernels: Kernels,
        raw: Tensor,
        tokens: Tensor,
        wanted: Sequence[LogprobOptions],
        filtered: Tensor | None = None,
    ) -> None:
        self._wanted = wanted
        stats = kernels.row_stats(raw)
        likeliest = _likeliest(raw, max(row.alternatives for row in wanted))
        ids = torch.cat([tokens.long().clamp(min=0)[:, None], likeliest], dim=1)
        results = [
            ids,
            (raw.gather(1, ids) - stats.log_total[:, None]).clamp(min=_LEAST_LOGPROB),
            stats.entropy,
        ]
        if filtered is not None:
            # The raw logits of the survivors: -inf times 0 is NaN. This is quicker than a boolean mask.
            kept = kernels.row_stats(
                filtered.mul(0).nan_to_num_(-math.inf).add_(raw), counts=True
            )
            results += [
                kept.alive,
                (kept.log_total - stats.log_total).exp().clamp(max=1),
            ]
            if any(row.distribution for row in wanted):
                results += [raw - stats.log_total[:, None], filtered > -math.inf]
        self._download = Download(results)

    def wait(self) -> list[Score]:
        arrays = self._download.wait()
        ids, logprobs, entropies, *kept = (array.tolist() for array in arrays[:5])
        return [
            Score(
                logprob=logprobs[row][0],
                entropy=entropies[row],
                alternatives=list(zip(ids[row][1:], logprobs[row][1:], strict=True))[
                    : wanted.alternatives
                ],
                kept=Kept(int(kept[0][row]), kept[1][row]) if wanted.kept else None,
                distribution=Distribution(arrays[5][row], arrays[6][row])
                if wanted.distribution
                else None,
            )
            for row, wanted in enumerate(self._wanted)
        ]


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """`topk`'s ids, several times quicker: they lie in the groups with the largest maxima, or in the tail."""
    rows, vocab_size = logits.shape
    groups = vocab_size // _GROUP
    if not 0 < count < groups:
        return (
            logits[:, : vocab_size if count else 0].topk(min(count, vocab_size)).indices
        )
    best = (
        logits[:, : groups * _GROUP]
        .unflatten(1, (groups, _GROUP))
        .amax(-1)
        .topk(count)
        .indices
    )
    members = best[:, :, None] * _GROUP + torch.arange(_GROUP, device=logits.device)
    tail = torch.arange(groups * _GROUP, vocab_size, device=logits.device).expand(
        rows, -1
    )
    ids = torch.cat([members.flatten(1), tail], dim=1)
    return ids.gather(1, logits.gather(1, ids).topk(count).indices)
