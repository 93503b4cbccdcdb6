"""Which stages a sequence goes through, and how a batch serves several such orders."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from typica.sampling.biases import LogitBias, Mask
from typica.sampling.dry import Dry
from typica.sampling.filters import FILTERS, DropNegligible
from typica.sampling.penalties import RepetitionPenalties
from typica.sampling.stage import Stage
from typica.sampling.state import SamplingState
from typica.sampling.temperature import Temperature

Chain = tuple[type[Stage], ...]
"""The stages that a sequence has on, in its order."""

_EDITS = (Mask, LogitBias, RepetitionPenalties, Dry)


def chain_of(state: SamplingState) -> Chain:
    params = state.params
    order: Chain
    if params.is_greedy:
        order = (*_EDITS, Temperature)
    elif params.temperature_last:
        order = (*_EDITS, DropNegligible, *FILTERS, Temperature)
    else:
        order = (*_EDITS, DropNegligible, Temperature, *FILTERS)
    return tuple(stage for stage in order if stage.is_on(state))


class Pass(NamedTuple):
    """One run of a stage over the batch."""

    stage: type[Stage]
    chains: list[int]  # the indices of those that take part


def merge_chains(chains: Sequence[Chain]) -> list[Pass]:
    """Returns passes in which every chain meets its own stages in its own order.

    A stage runs more than once only if the chains disagree about its place.
    """
    passes = []
    progress = [0] * len(chains)
    waiting_for: dict[type[Stage], list[int]] = defaultdict(list)
    uses_left = Counter(stage for chain in chains for stage in chain)
    for index, chain in enumerate(chains):
        if chain:
            waiting_for[chain[0]].append(index)

    def latecomers(stage: type[Stage]) -> int:
        """Counts the chains that need the stage, and have not yet come to it."""
        return uses_left[stage] - len(waiting_for[stage])

    while waiting_for:
        stage = min(waiting_for, key=latecomers)
        members = waiting_for.pop(stage)
        passes.append(Pass(stage, members))
        uses_left[stage] -= len(members)
        for index in members:
            progress[index] += 1
            if progress[index] < len(chains[index]):
                waiting_for[chains[index][progress[index]]].append(index)
    return passes
