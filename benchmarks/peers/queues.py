"""How far ahead the workers of the DataLoader and of Grain may run."""

BLOCKS_AHEAD = 4


def queue_length(batch_bytes: int) -> int:
    """Workers that take turns must each queue a piece while another reads its own, and fill the queue in a warm-up."""
    return min(max(BLOCKS_AHEAD, 2**25 // batch_bytes), 128)
