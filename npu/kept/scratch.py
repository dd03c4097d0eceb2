"""The blocks at the end of a shared pool, on which a worker warms up. Free of torch."""

# The further blocks that the first sequence of a graph's trial spans.
TRIAL_SPAN = 8


def scratch_blocks(block_size: int, rows: int, *, on_card: bool) -> int:
    """On a card, each of the largest step's rows needs a place of its own in them."""
    return -(-rows // block_size) + TRIAL_SPAN if on_card else 1
