"""Builds batches by hand, for tests that need a particular block table."""

import torch

from typica.kernels.operands import BLOCK_SIZE, Batch


def one_sequence(positions, table, device):
    """Returns the batch in which one sequence runs the tokens at `positions`."""

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    slots = [table[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in positions]
    return Batch(
        positions=integers(positions),
        slot_mapping=integers(slots),
        query_starts=integers([0, len(positions)]),
        block_tables=integers([table]),
        rope_rows=integers(positions),
    )
