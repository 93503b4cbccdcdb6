"""A sorted set of integers for compiled code, in which the n-th is quick to find.

The set is a list of sorted blocks, none of them empty. A change therefore moves only
the keys of one block, and a search by position skips whole blocks.
"""

from typica.jit import cached_njit

SortedBlocks = list[list[int]]

# This value stands for a key that is not there. It sorts after every real key.
ABSENT = 2**63 - 1
_MAX_BLOCK_LENGTH = 256


@cached_njit(nogil=True)
def new_blocks() -> SortedBlocks:
    """Returns a set that has no real keys."""
    # ABSENT is never removed, so every other key has a block to go into.
    return [[ABSENT]]


@cached_njit(nogil=True)
def add_key(blocks: SortedBlocks, key: int) -> None:
    """Adds a key, and splits its block in two if the block has grown too long."""
    block_index, key_index = _locate(blocks, key)
    block = blocks[block_index]
    block.insert(key_index, key)
    if len(block) > _MAX_BLOCK_LENGTH:
        half = _MAX_BLOCK_LENGTH // 2
        blocks.insert(block_index + 1, block[half:])
        del block[half:]


@cached_njit(nogil=True)
def remove_key(blocks: SortedBlocks, key: int) -> None:
    """Removes a key, which must be in the set."""
    block_index, key_index = _locate(blocks, key)
    blocks[block_index].pop(key_index)
    if len(blocks[block_index]) == 0:
        blocks.pop(block_index)


@cached_njit(nogil=True)
def nth_key(blocks: SortedBlocks, n: int) -> int:
    """Returns the key that has `n` smaller ones, or `ABSENT` if there is none."""
    for block in blocks:
        if n < len(block):
            return block[n]
        n -= len(block)
    return ABSENT


@cached_njit(nogil=True)
def _locate(blocks: SortedBlocks, key: int) -> tuple[int, int]:
    """Finds the first key not below `key`, and returns its block and its index there.

    Both binary searches are written out because Numba cannot compile `bisect`.
    """
    low = 0
    high = len(blocks) - 1
    while low < high:
        middle = (low + high) // 2
        if blocks[middle][-1] < key:
            low = middle + 1
        else:
            high = middle
    block_index = low

    block = blocks[block_index]
    low = 0
    high = len(block) - 1
    while low < high:
        middle = (low + high) // 2
        if block[middle] < key:
            low = middle + 1
        else:
            high = middle
    return block_index, low
