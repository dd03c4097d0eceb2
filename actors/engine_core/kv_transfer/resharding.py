"""How the KV heads are re-split between prefill's ranks and decode's. Pure."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from actors.args import EngineArgs
from npu.distributed.shard import Shard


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


def own_slices(args: EngineArgs, heads_of: Callable[[Shard], range]) -> list[HeadSlice]:
    """The slices that this rank of a prefill engine sends, or of a decode engine receives."""
    ours, theirs = (
        [heads_of(Shard.of(args.model, rank, size)) for rank in range(size)]
        for size in (args.size, args.other_size)
    )
    if args.decodes:
        return [each for each in split(theirs, ours) if args.rank in each.receivers]
    return [each for each in split(ours, theirs) if args.rank == each.sender]


def _holders(ranks: Sequence[range], head: int) -> tuple[int, ...]:
    return tuple(rank for rank, heads in enumerate(ranks) if head in heads)
