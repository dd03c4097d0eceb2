"""The protocol within a tensor-parallel replica. Rank 0 decides, and the others follow:

    rank 0 -> others   Join                         meet in the rendezvous, and warm up
    rank 0 -> others   Step                         how it went comes back in its last collective
    rank 0 -> others   PutKv, GetKv   Moved         or Failed; Abort ends it from rank 0's side
    rank 0 -> others   CommitBlocks
    rank 0 -> others   VerifyBlocks   BlocksVerified
    rank 0 -> others   Audit          StatusReport
    rank 0 -> others   RunCanary, ScrubWeights      RankChecked

A rank's model thread takes the work in the order of the messages, so all caches see one history.
"""

from actors.messages import Abort, About, Audit, Failed, Message, StatusReport
from npu.distributed.outline import Outline
from supervisor.ipc.messages import Identity


class Join(Message, frozen=True):
    # Where rank 0 hands out the rendezvous of this incarnation.
    address: str


class Step(Message, frozen=True):
    """Launch the batch, if there is one, and collect the steps that were launched before it."""

    batch: Outline | None
    # Whether this batch is left for the next Step to collect.
    keeps_running: bool
    # The request that has the step to itself, if one does.
    subject: str


class MoveKv(About, frozen=True):
    """The receiver's own heads of tokens [start, end), to or from the store."""

    store: Identity
    blocks: list[int]
    start: int
    end: int
    # If set, `blocks` is one page of recurrent state, and the range is one of its layers.
    is_state: bool = False


class PutKv(MoveKv, frozen=True):
    pass


class GetKv(MoveKv, frozen=True):
    pass


class KvMoved(About, frozen=True):
    pass


class CommitBlocks(Message, frozen=True):
    """Record the checksums of these blocks of a cache. Each block has its tag."""

    cache: str
    blocks: dict[int, int]
    # (source, target): blocks to copy first.
    copies: list[tuple[int, int]]


class VerifyBlocks(Message, frozen=True):
    cache: str
    blocks: dict[int, int]


class BlocksVerified(Message, frozen=True):
    rank: int
    # None if the rank had no memory for the check.
    damaged: list[int] | None


class RunCanary(Message, frozen=True):
    slot: int
    # Whether to take a checksum of each share that goes to a collective.
    is_traced: bool


class ScrubWeights(Message, frozen=True):
    """Scrub the next piece of the weights."""

    from_start: bool


class RankChecked(Message, frozen=True):
    rank: int
    # Whether the scrub has reached the end, and what it found.
    is_done: bool = True
    damage: str | None = None
    shares: tuple[int, ...] = ()


CheckOrder = RunCanary | ScrubWeights
ToRank = CheckOrder | CommitBlocks | VerifyBlocks | Join | Step | PutKv | GetKv | Abort | Audit
FromRank = RankChecked | BlocksVerified | KvMoved | Failed | StatusReport
