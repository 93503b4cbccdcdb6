"""A sorted set of integers for compiled code, in which the n-th smallest is quick to find.

It is a list of sorted blocks, so that a change moves one block's worth of keys and a search by
position skips whole blocks. No block is empty.
"""

from typica.jit import cached_njit

SortedBlocks = list[list[int]]

ABSENT = 2**63 - 1  # stands for a key that is not there, and sorts after every real one
_LARGEST_BLOCK = 256


@cached_njit(nogil=True)
def new_blocks() -> SortedBlocks:
    return [
        [ABSENT]
    ]  # with this key in it for good, every other key has a block to go to


@cached_njit(nogil=True)
def add_key(blocks: SortedBlocks, key: int) -> None:
    number, index = _locate(blocks, key)
    block = blocks[number]
    block.insert(index, key)
    if len(block) > _LARGEST_BLOCK:
        blocks.insert(
            number + 1,
            [block.pop(_LARGEST_BLOCK // 2) for _ in range(_LARGEST_BLOCK // 2 + 1)],
        )


@cached_njit(nogil=True)
def remove_key(blocks: SortedBlocks, key: int) -> None:
    number, index = _locate(blocks, key)
    blocks[number].pop(index)
    if len(blocks[number]) == 0:
        blocks.pop(number)


@cached_njit(nogil=True)
def nth_key(blocks: SortedBlocks, n: int) -> int:
    """The key that has `n` smaller ones, or `ABSENT`."""
    for block in blocks:
        if n < len(block):
            return block[n]
        n -= len(block)
    return ABSENT


@cached_njit(nogil=True)
def _locate(blocks: SortedBlocks, key: int) -> tuple[int, int]:
    """The block and the index in it of the first key that is no smaller than `key`."""
    number, high = 0, len(blocks) - 1
    while number < high:
        middle = (number + high) // 2
        number, high = (
            (middle + 1, high) if blocks[middle][-1] < key else (number, middle)
        )
    block = blocks[number]
    index, high = 0, len(block) - 1
    while index < high:
        middle = (index + high) // 2
        index, high = (middle + 1, high) if block[middle] < key else (index, middle)
    return number, index
