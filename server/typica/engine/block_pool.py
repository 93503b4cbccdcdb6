"""The blocks of the KV cache: who holds each, and which hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class BlockPool:
    """Counts references to blocks, and is the prefix cache.

    A full block is *published* under a key that names its contents, and never changes
    again. When its last holder releases it, it can still be found until its room is
    needed.
    """

    def __init__(self, blocks: range) -> None:
        self.size = len(blocks)
        self.never_used = blocks
        self._holders = dict.fromkeys(blocks, 0)
        # The last to be released is used first, to touch the least memory.
        self._blank = list(reversed(blocks))
        # Published blocks that nobody holds, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def allocate(self) -> int:
        block = self._take_blank() if self._blank else self._evict()
        self._holders[block] = 1
        return block

    def find(self, key: Hashable) -> int | None:
        return self._block_of.get(key)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def share(self, block: int) -> None:
        self._holders[block] += 1
        self._evictable.pop(block, None)

    def publish(self, block: int, key: Hashable) -> int:
        """Returns the block that the caller now holds.

        That is an earlier one, if one with the same contents has been published.
        """
        earlier = self._block_of.get(key)
        if earlier is not None:
            self.share(earlier)
            self.release([block])
            return earlier
        self._block_of[key] = block
        self._key_of[block] = key
        return block

    def release(self, blocks: Sequence[int]) -> None:
        # A prefix is evicted from its end, since its start is of use without the rest.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def _take_blank(self) -> int:
        block = self._blank.pop()
        if block in self.never_used:
            self.never_used = self.never_used[1:]
        return block

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        key = self._key_of.pop(block)
        del self._block_of[key]
        return block
