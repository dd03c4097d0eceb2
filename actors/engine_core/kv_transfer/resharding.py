"""How the KV heads are re-split between prefill's ranks and decode's. Pure."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class HeadSlice(NamedTuple):
    """Heads that are sent together: one rank puts them, and each rank that holds them gets them."""

    heads: range
    sender: int
    receivers: tuple[int, ...]


def split(senders: Sequence[range], receivers: Sequence[range]) -> list[HeadSlice]:
    """Takes each rank's KV heads on either side, and cuts wherever either side does."""
    cuts = sorted({cut for heads in (*senders, *receivers) for cut in (heads.start, heads.stop)})
    return [
        HeadSlice(range(start, stop), _holders(senders, start)[0], _holders(receivers, start))
        for start, stop in pairwise(cuts)
    ]


def _holders(ranks: Sequence[range], head: int) -> tuple[int, ...]:
    return tuple(rank for rank, heads in enumerate(ranks) if head in heads)
