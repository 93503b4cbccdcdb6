"""Sorts a model's layers into groups, whose blocks all come from one pool.

The layers of a group have the same need, and share a block table. Groups have about
the same number of layers, so that any block can serve any group. A model with one full
layer to five sliding ones thus has six groups, and five of them free their old blocks.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple, Self

from typica.kernels.interface import Kernels
from typica.kernels.operands import Attention, KVCache
from typica.model.cache_needs import CacheNeed, FullContext, OwnCache, SharedWith

PADDING_BLOCK = 0
"""No sequence is given this block.

The tokens that pad a step write to it, and it stands for the blocks that have been
freed in a block table.
"""

_MOST_GROUPS = 8  # about: each costs the host a block table a step


class CacheGroup(NamedTuple):
    need: OwnCache
    layers: list[int]


class LayerCache(NamedTuple):
    """Where one layer finds its keys and values."""

    kv: KVCache
    group: int


@dataclass(frozen=True)
class CacheLayout:
    """Which layers share a block table, and how much memory a block takes."""

    attentions: Sequence[Attention]
    groups: Sequence[CacheGroup]
    source_of: dict[int, int]  # for each layer that shares another layer's cache

    @classmethod
    def plan(
        cls,
        attentions: Sequence[Attention],
        needs: Sequence[CacheNeed],
        *,
        context: int,
        step_tokens: int,
    ) -> Self:
        source_of = {}
        layers_with: dict[OwnCache, list[int]] = defaultdict(list)
        whole_context = FullContext().most_blocks(context, step_tokens)
        for layer, need in enumerate(needs):
            if isinstance(need, SharedWith):
                source_of[layer] = need.layer
            elif need.most_blocks(context, step_tokens) < whole_context:
                layers_with[need].append(layer)
            else:  # a window that would never free a block needs no table of its own
                layers_with[FullContext()].append(layer)

        counts = [len(layers) for layers in layers_with.values()]
        group_size = max(min(counts), math.ceil(sum(counts) / _MOST_GROUPS))
        groups = [
            CacheGroup(need, layers[start : start + group_size])
            for need, layers in layers_with.items()
            for start in range(0, len(layers), group_size)
        ]
        return cls(attentions, groups, source_of)

    @property
    def needs(self) -> list[OwnCache]:
        return [group.need for group in self.groups]

    def most_blocks(self, context: int, step_tokens: int) -> int:
        """Returns the blocks that one sequence needs, to fill a context this long."""
        return sum(need.most_blocks(context, step_tokens) for need in self.needs)

    def block_bytes(self, kernels: Kernels) -> int:
        groups = kernels.new_caches(self._grouped_attentions(), blocks=1)
        sizes = [
            [kv.keys.nbytes + kv.values.nbytes for kv in group] for group in groups
        ]
        return sum(map(max, zip_longest(*sizes, fillvalue=0)))

    def allocate(self, kernels: Kernels, blocks: int) -> list[LayerCache]:
        """Returns a cache for each layer."""
        caches = {}
        memory = kernels.new_caches(self._grouped_attentions(), blocks)
        for index, group in enumerate(self.groups):
            for layer, kv in zip(group.layers, memory[index], strict=True):
                caches[layer] = LayerCache(kv, index)
        layers = range(len(self.attentions))
        return [caches[self.source_of.get(layer, layer)] for layer in layers]

    def allocate_overlaid(self, kernels: Kernels, blocks: int) -> list[LayerCache]:
        """Returns caches that take one layer's memory, and so give wrong results.

        They serve to measure how much other memory a step takes.
        """
        memory = kernels.new_caches([[layer] for layer in self.attentions], blocks)
        return [LayerCache(kv, group=0) for [kv] in memory]

    def _grouped_attentions(self) -> list[list[Attention]]:
        return [[self.attentions[i] for i in group.layers] for group in self.groups]
