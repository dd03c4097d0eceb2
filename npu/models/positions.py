"""M-RoPE: the time, row and column that each token is rotated by. Free of torch.

Text advances all three together. An image's tokens share one time and count rows and columns from
it, and the text after it goes on from the largest of those. So a token's position follows from its
index and the grids before it, and there is no state to keep, to move or to rebuild.
"""

from collections.abc import Iterator, Sequence

from npu.batch import Grid


def positions(start: int, end: int, grids: Sequence[Grid]) -> Iterator[tuple[int, int, int]]:
    """The positions of a sequence's tokens [start, end). `grids` are all its images, in order."""
    behind = 0  # how far positions have fallen behind indexes
    for first, rows, columns in grids:
        if first >= end:
            break
        after = first + rows * columns
        if start < after:
            yield from ((index - behind,) * 3 for index in range(start, first))
            time = first - behind
            for index in range(max(start, first), min(after, end)):
                row, column = divmod(index - first, columns)
                yield time, time + row, time + column
            start = after
        behind += rows * columns - max(rows, columns)
    yield from ((index - behind,) * 3 for index in range(start, end))


def lag(grids: Sequence[Grid]) -> int:
    """How far the positions of the text after all of these images are behind its indexes."""
    return sum(rows * columns - max(rows, columns) for _, rows, columns in grids)
