import itertools

import pytest

from actors.engine_core.kv_transfer.resharding import HeadSlice, split

HEADS = 6
SIZES = (1, 2, 3, 6, 12)


def layout(size):
    starts = (rank * HEADS // size for rank in range(size))
    return [range(start, start + max(HEADS // size, 1)) for start in starts]


def test_heads_are_cut_wherever_either_side_cuts_them():
    assert split(layout(2), layout(3)) == [
        HeadSlice(range(2), 0, (0,)),
        HeadSlice(range(2, 3), 0, (1,)),
        HeadSlice(range(3, 4), 1, (1,)),
        HeadSlice(range(4, 6), 1, (2,)),
    ]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(SIZES, SIZES)))
def test_each_head_is_sent_once_and_reaches_every_rank_that_holds_it(source, target):
    senders, receivers = layout(source), layout(target)
    pieces = split(senders, receivers)
    assert [head for piece in pieces for head in piece.heads] == list(range(HEADS))
    assert all(set(piece.heads) <= set(senders[piece.sender]) for piece in pieces)
    for rank, heads in enumerate(receivers):
        assert [h for piece in pieces if rank in piece.receivers for h in piece.heads] == [*heads]
