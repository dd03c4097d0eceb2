"""A request as the scheduler sees it. Others read a Sequence, and only the scheduler changes it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from actors.messages import Request


class State(Enum):
    WAITING = auto()  # for blocks
    HELD = auto()  # it has them, and the next move is another actor's
    PROMPT = auto()
    DECODING = auto()
    GONE = auto()


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]
    state: State = State.WAITING
    blocks: list[int] = field(default_factory=list)
    # The leading tokens whose KV is in the blocks, and how many of them the cache gave.
    computed: int = 0
    cached: int = 0
    # The steps that it is in which have been launched, and whose results have not been applied.
    in_flight: int = 0
    # It missed a draw, so its step in flight has the wrong token, and it joins no other meanwhile.
    is_rewound: bool = False
    hashes: list[bytes] = field(default_factory=list)
    remembered_blocks: int = 0
    # It keeps its blocks and its place, but is in no step, until its grammar's mask is ready.
    paused: bool = False
    # How often the scheduler let a later arrival go first. The audit takes that for no starvation.
    deferred: int = 0

    @property
    def generated(self) -> int:
        return self.request.generated + len(self.tokens) - len(self.request.tokens)

    @property
    def left(self) -> int:
        return len(self.tokens) - self.computed


# Sequences, each with the number of its tokens to compute.
Batch = list[tuple[Sequence, int]]
