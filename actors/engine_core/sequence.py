"""A request as the scheduler sees it. Others read a Sequence, and only the scheduler changes it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from actors.messages import Request


class State(Enum):
    WAITING = auto()  # for blocks
    HELD = auto()  # has blocks, and waits for another actor
    PROMPT = auto()
    DECODING = auto()
    GONE = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    tokens: list[int]
    state: State = State.WAITING
    blocks: list[int] = field(default_factory=list)
    # The leading tokens whose KV is in the blocks, and how many of them came from the cache.
    computed: int = 0
    cached: int = 0
    # The number of its steps that have been launched, and whose results have not been applied.
    in_flight: int = 0
    # Its mask was late, so its step in flight has the wrong token. It joins no other step
    # meanwhile.
    is_rewound: bool = False
    hashes: list[bytes] = field(default_factory=list)
    remembered_blocks: int = 0
    # It has taken a doubted block from the cache, so all that it computes is doubted too.
    is_doubted: bool = False
    # It keeps its blocks and its place, but is in no step, until its grammar's mask is ready.
    paused: bool = False
    # How often the scheduler let a later arrival go first, which the audit counts as progress.
    deferred: int = 0
    # With recurrent state: the page of its state after each number of tokens, from `computed` on,
    # and the numbers at which its prompt is to leave snapshots.
    states: dict[int, int] = field(default_factory=dict)
    snapshots: list[int] = field(default_factory=list)
    # The cached blocks that follow its snapshot. They can serve only in a hand-over.
    borrowed: list[int] = field(default_factory=list)
    # If more images are to come: the position of the first, at which its prompt waits for them.
    stop: int | None = None

    @property
    def awaits_images(self) -> bool:
        return self.stop is not None and self.computed >= self.stop

    @property
    def generated(self) -> int:
        return self.request.generated + len(self.tokens) - len(self.request.tokens)

    @property
    def left(self) -> int:
        return len(self.tokens) - self.computed


# Sequences, each with the number of its tokens to compute.
Batch = list[tuple[Sequence, int]]
