"""What every sampler stage has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from typica.kernels.interface import Kernels
from typica.kernels.transfer import Array, upload
from typica.sampling.params import OFF, SamplingParams
from typica.sampling.randomness import Purpose, random_words
from typica.sampling.state import SamplingState, SpecialIds

_Resource = TypeVar("_Resource")


@dataclass
class SamplerContext:
    """What stays the same for as long as the engine runs."""

    kernels: Kernels
    vocab_size: int
    special_ids: SpecialIds
    max_rows: int
    _resources: dict[object, Any] = field(default_factory=dict)

    def resource(self, make: Callable[["SamplerContext"], _Resource]) -> _Resource:
        """Returns what `make` made on the first call, such as a table on the device."""
        if make not in self._resources:
            self._resources[make] = make(self)
        return self._resources[make]

    def upload(self, array: Array) -> Tensor:
        return upload(array, self.kernels.device)


class Members:
    """The rows of a batch that have a stage on."""

    def __init__(self, batch: Sequence[SamplingState | None], rows: Array) -> None:
        self.batch_size = len(batch)
        self.rows = rows
        self._batch = batch

    @cached_property
    def states(self) -> list[SamplingState]:
        states = (self._batch[row] for row in self.rows.tolist())
        return [state for state in states if state is not None]

    def where(self, holds: Callable[[SamplingParams], bool]) -> Array:
        """Returns a flag for each row of the batch, set for the members that pass."""
        flags = np.zeros(self.batch_size, bool)
        flags[self.rows] = [holds(state.params) for state in self.states]
        return flags

    def random_words(self, purpose: Purpose) -> Array:
        """Returns two random int32 for each row of the batch, for its next token."""
        words = np.zeros((self.batch_size, 2), np.int32)
        counters = [(state.generated, state.retries) for state in self.states]
        random_words(self._streams, np.array(counters), purpose.value, self.rows, words)
        return words

    @cached_property
    def _streams(self) -> Array:
        return np.array([state.stream for state in self.states], np.uint64)


@dataclass
class Stage(ABC):
    """One rule of sampling, for all rows of a batch at once.

    A subclass is a dataclass, and its own fields are its settings. Each is named as a
    numeric field of `SamplingParams`, and holds a float32 for each row of the batch. In
    the rows that are not members it holds the field's default, with which `apply` must
    leave a row alone.

    The sampler makes a new stage whenever the batch changes. What has to last longer
    belongs in a `StageState` for each sequence, or in `SamplerContext.resource`.
    """

    context: SamplerContext
    members: Members

    @abstractmethod
    def apply(self, logits: Tensor) -> None:
        """Changes `[rows, vocab]` in place, and never waits for the device."""

    @classmethod
    def is_on(cls, state: SamplingState) -> bool:
        """By default a stage is on if its first setting is not at its default."""
        switch = setting_names(cls)[0]
        return getattr(state.params, switch) != OFF[switch]

    @property
    def kernels(self) -> Kernels:
        return self.context.kernels

    def keep_from(self, logits: Tensor, floor: Tensor) -> None:
        """Masks the logits below each row's floor."""
        self.kernels.keep_between(logits, floor, torch.full_like(floor, math.inf))

    def keep_up_to(self, logits: Tensor, ceiling: Tensor) -> None:
        """Masks the logits above each row's ceiling."""
        self.kernels.keep_between(logits, torch.full_like(ceiling, -math.inf), ceiling)

    def add(self, logits: Tensor, rows: Array, tokens: Array, amounts: Array) -> None:
        """Adds float32 amounts to single logits."""
        if len(tokens):
            cells = self.context.upload(rows * self.context.vocab_size + tokens)
            logits.view(-1).index_add_(0, cells, self.context.upload(amounts))


@cache
def setting_names(stage: type[Stage]) -> list[str]:
    common = {common_field.name for common_field in fields(Stage)}
    return [setting.name for setting in fields(stage) if setting.name not in common]
