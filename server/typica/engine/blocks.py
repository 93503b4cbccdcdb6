"""Who holds which block of the KV cache, and which blocks hold a prefix that may be used again."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A published block never changes. Once released it stays findable until its room is needed."""

    def __init__(self, blocks: range) -> None:
        self.size = len(blocks)
        self._holders = dict.fromkeys(blocks, 0)
        self._blank = list(
            reversed(blocks)
        )  # the last to be released goes first, to touch the least memory
        self.never_used = blocks
        self._evictable: OrderedDict[int, None] = (
            OrderedDict()
        )  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
            if block in self.never_used:
                self.never_used = self.never_used[1:]
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def share(self, block: int) -> None:
        self._holders[block] += 1
        self._evictable.pop(block, None)

    def publish(self, block: int, digest: bytes) -> int:
        """Returns the block that the caller now holds, an earlier one if that has the same contents."""
        first = self._block_of.setdefault(digest, block)
        if first == block:
            self._digest_of[block] = digest
        else:
            self.share(first)
            self.release([block])
        return first

    def release(self, blocks: Iterable[int]) -> None:
        # Backwards, so that a prefix is evicted from its end: the start is of use without the rest.
        for block in reversed(list(blocks)):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._digest_of:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)
