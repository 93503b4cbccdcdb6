"""Computes tokens' scores on the device, and unpacks them once they reach the host."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from typica.kernels.interface import Kernels
from typica.kernels.transfer import Download
from typica.sampling.logprobs import Distribution, Kept, LogprobOptions, Score

_GROUP_SIZE = 64
_LEAST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI's API reports this in its place


class PendingScores:
    """The score of one token for each row of logits, on its way to the host."""

    def __init__(
        self,
        kernels: Kernels,
        raw: Tensor,
        tokens: Tensor,
        options: Sequence[LogprobOptions],
        candidates: Tensor | None = None,
    ) -> None:
        """`raw` is the model's logits, and `candidates` is what the stages left."""
        self._options = options
        stats = kernels.row_stats(raw)
        log_total = stats.log_total[:, None]
        likeliest = _top_ids(raw, max(option.alternatives for option in options))
        ids = torch.cat([tokens.long().clamp(min=0)[:, None], likeliest], dim=1)
        results = {
            "ids": ids,
            "logprobs": (raw.gather(1, ids) - log_total).clamp(min=_LEAST_LOGPROB),
            "entropy": stats.entropy,
        }
        if candidates is not None:
            # -inf times 0 is NaN. This is quicker than a boolean mask.
            zero_if_kept = candidates.mul(0).nan_to_num_(-math.inf)
            kept = kernels.row_stats(zero_if_kept.add_(raw), counts=True)
            results["kept_count"] = kept.alive
            results["kept_mass"] = (kept.log_total - stats.log_total).exp().clamp(max=1)
            if any(option.distribution for option in options):
                results["all_logprobs"] = raw - log_total
                results["is_kept"] = candidates > -math.inf
        self._names = list(results)
        self._download = Download(list(results.values()))

    def wait(self) -> list[Score]:
        results = dict(zip(self._names, self._download.wait(), strict=True))
        ids = results["ids"].tolist()
        logprobs = results["logprobs"].tolist()
        entropies = results["entropy"].tolist()
        scores = []
        for row, option in enumerate(self._options):
            wanted = slice(1, 1 + option.alternatives)
            alternatives = zip(ids[row][wanted], logprobs[row][wanted], strict=True)
            kept = None
            if option.kept:
                count = int(results["kept_count"][row])
                kept = Kept(count, float(results["kept_mass"][row]))
            distribution = None
            if option.distribution:
                is_kept = results["is_kept"][row]
                distribution = Distribution(results["all_logprobs"][row], is_kept)
            logprob = logprobs[row][0]
            score = Score(logprob, entropies[row], [*alternatives], kept, distribution)
            scores.append(score)
        return scores


def _top_ids(logits: Tensor, count: int) -> Tensor:
    """Returns what `topk` would, several times quicker.

    The largest logits lie in the groups with the largest maxima, or after the last
    whole group.
    """
    rows, vocab_size = logits.shape
    groups = vocab_size // _GROUP_SIZE
    if count == 0:
        return logits.new_empty((rows, 0), dtype=torch.long)
    if count >= groups:
        return logits.topk(min(count, vocab_size)).indices
    tail_start = groups * _GROUP_SIZE
    maxima = logits[:, :tail_start].unflatten(1, (groups, _GROUP_SIZE)).amax(-1)
    group_starts = maxima.topk(count).indices * _GROUP_SIZE
    members = group_starts[:, :, None] + torch.arange(_GROUP_SIZE, device=logits.device)
    tail = torch.arange(tail_start, vocab_size, device=logits.device).expand(rows, -1)
    ids = torch.cat([members.flatten(1), tail], dim=1)
    return ids.gather(1, logits.gather(1, ids).topk(count).indices)
