"""How far ahead the workers of the DataLoader and of Grain may run."""


def queue_length(batch_bytes: int) -> int:
    """Workers that take turns must each queue a piece while another reads its own, and fill the queue in a warm-up."""
    return min(max(4, 2**25 // batch_bytes), 128)
