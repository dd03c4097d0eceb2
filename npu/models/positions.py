"""M-RoPE: the time, row and column that each token is rotated by. Free of torch.

Text advances all three together. An image's tokens share one time and count rows and columns from
it. A video is a series of images that count from the same place, each at its own time. The text
after either goes on from the largest of its positions. So a token's position follows from its
index and the grids before it, and there is no state to keep, to move or to rebuild.
"""

from collections.abc import Iterator, Sequence

from npu.batch import Grid


def positions(start: int, end: int, grids: Sequence[Grid]) -> Iterator[tuple[int, int, int]]:
    """The positions of tokens [start, end). `grids` are all the images and videos, in order."""
    behind = 0  # how far positions have fallen behind indexes
    for grid in grids:
        first, rows, columns, *later_times = grid
        if first >= end:
            break
        times = (0, *later_times)
        after = first + len(times) * rows * columns
        if start < after:
            yield from ((index - behind,) * 3 for index in range(start, first))
            origin = first - behind
            for index in range(max(start, first), min(after, end)):
                picture, place = divmod(index - first, rows * columns)
                row, column = divmod(place, columns)
                yield origin + times[picture], origin + row, origin + column
            start = after
        behind += _lag(grid)
    yield from ((index - behind,) * 3 for index in range(start, end))


def lag(grids: Sequence[Grid]) -> int:
    """How far the positions of the text after all of these grids are behind its indexes."""
    return sum(map(_lag, grids))


def _lag(grid: Grid) -> int:
    """Negative for a long video of few, small frames."""
    _, rows, columns, *later_times = grid
    last_time = later_times[-1] if later_times else 0
    return (1 + len(later_times)) * rows * columns - max(rows, columns, last_time + 1)
