"""Sets the stages up for one batch. This is done again only when the batch changes."""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np

from typica.kernels.transfer import Array
from typica.sampling.order import Chain, chain_of, merge_chains
from typica.sampling.params import OFF
from typica.sampling.stage import Members, SamplerContext, Stage, setting_names
from typica.sampling.state import SamplingState
from typica.sampling.temperature import Temperature

_NUMERIC_FIELDS = [name for name, off in OFF.items() if isinstance(off, int | float)]
_COLUMN_OF = {name: column for column, name in enumerate(_NUMERIC_FIELDS)}
_OFF_SETTINGS = np.array([OFF[name] for name in _NUMERIC_FIELDS], np.float32)

_Stage = TypeVar("_Stage", bound=Stage)


class SequencePlan(NamedTuple):
    """What a sequence's params come to. It is worked out when the sequence joins."""

    chain: Chain
    ends_in_temperature: bool  # which is left out of the chain, for the draw to apply
    settings: bytes  # a float32 for each numeric field

    @classmethod
    def of(cls, state: SamplingState) -> Self:
        chain = chain_of(state)
        ends_in_temperature = chain[-1:] == (Temperature,)
        if ends_in_temperature:
            chain = chain[:-1]
        values = [getattr(state.params, name) for name in _NUMERIC_FIELDS]
        return cls(chain, ends_in_temperature, np.array(values, np.float32).tobytes())


class SamplingBatch:
    """The stages of a batch, in the order in which they run."""

    def __init__(
        self,
        context: SamplerContext,
        states: Sequence[SamplingState | None],
        plans: Sequence[SequencePlan],
    ) -> None:
        """A row with no state is drawn from, and nobody reads it. It has no plan."""
        self.states = list(states)
        self._context = context
        rows = [row for row, state in enumerate(states) if state is not None]
        self.live = Members(self.states, np.array(rows))
        self.scored = {
            row: state.logprobs
            for row, state in zip(rows, self.live.states, strict=True)
            if state.logprobs
        }

        chains, ends_in_temperature, settings = zip(*plans, strict=True)
        all_settings = np.frombuffer(b"".join(settings), np.float32)
        self._settings = all_settings.reshape(len(plans), -1)
        index_of: dict[Chain, int] = {}
        chain_indices = [index_of.setdefault(chain, len(index_of)) for chain in chains]
        chain_of_row = np.array(chain_indices)

        self.stages = []
        for stage, member_chains in merge_chains(list(index_of)):
            takes_part = np.zeros(len(index_of), bool)
            takes_part[member_chains] = True
            self.stages.append(self._set_up(stage, takes_part[chain_of_row]))
        self.draw_temperature = self._set_up(Temperature, np.array(ends_in_temperature))

    def _set_up(self, stage: type[_Stage], is_member: Array) -> _Stage:
        """`is_member` has a flag for each live row."""
        members = Members(self.states, self.live.rows[is_member])
        columns = [_COLUMN_OF[name] for name in setting_names(stage)]
        if not columns:
            return stage(self._context, members)
        settings = _OFF_SETTINGS[columns, None].repeat(len(self.states), axis=1)
        settings[:, members.rows] = self._settings[:, columns][is_member].T
        return stage(self._context, members, *self._context.upload(settings))
