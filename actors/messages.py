"""The protocol between actors. The API owns each request, and takes it through the stages:

    api -> encoder   Measure                 Measured     the layouts, from the images' headers
    api -> transfer  Lease                   Leased       space for its embeddings
    api -> encoder   Embed, unless cached    Embedded     the embeddings are in the store
    api -> decode    Reserve                 Reserved     blocks for the prompt
    api -> prefill   Prefill                 Prefilled    meanwhile KV flows through the store,
    api -> decode    Receive, FirstToken                  chunk by chunk
    api <- decode                            Tokens ...

A long video's images go in batches. While prefill computes one, the API repeats Lease and Embed for
the next, in the same space, and sends prefill Fetch. Fetched asks for the batch after that.

With no prefill replica, Compute takes the place of the Prefill and Receive lines. Any piece of work
may end in Failed instead, and Abort ends it from the API's side. An Abort never overtakes its
request: the API sends it only after the request has either been written or withdrawn.

With an outside store, tensors cross between two transfer actors, or from one to itself. The API
sends the source a Route. The source then sends the sink each Segment, and gets Collected back.

`id` names one attempt at a request. After a preemption or a fault it restarts under a new id, so
that what is left of the old attempt is ignored.

The API talks only to rank 0 of a tensor-parallel replica, and engine_core/parallel/ does the rest.
"""

from enum import StrEnum
from typing import Literal

import msgspec

from npu.batch import SampledToken, Sampling
from npu.models.resolution import Framing
from npu.multimodal.layout import ImageLayout
from supervisor.ipc.messages import Down, Identity

FaultCode = Literal[
    "actor_crashed",
    "actor_hung",
    "actor_unreachable",
    "request_lost",
    "transfer_failed",
    "device_error",
    "stage_unavailable",
    "shutting_down",
]
FinishReason = Literal["stop", "length"]


class Image(msgspec.Struct, frozen=True):
    """An image in a prompt. Its embeddings are in the store, under `digest`."""

    # Of the bytes, the processor's options and the request's cache scope.
    digest: str
    # The position in the prompt of the layout's first token.
    start: int
    layout: ImageLayout

    @property
    def end(self) -> int:
        return self.start + len(self.layout.tokens)


class Isolation(msgspec.Struct, frozen=True):
    """Isolates a quarantined suspect while its output has from `start` to `end` tokens."""

    # The request shares steps only with this group. A crash in such a step names it as its subject.
    group: str
    start: int
    end: int


class TokenRules(msgspec.Struct, frozen=True):
    """What `allowed_token_ids` and `bad_words` leave. Some token can always be drawn."""

    # A bit for each token that may be drawn, lowest first.
    allowed: bytes
    # The output may not end with any of these. Each has two tokens or more.
    banned_sequences: tuple[tuple[int, ...], ...] = ()


class Request(msgspec.Struct, frozen=True):
    """All that an engine needs to run or resume a request."""

    id: str
    # Every queue serves in this order, except for fair shares and `priority` in an engine.
    arrival: int
    # The prompt, and the output so far.
    tokens: list[int]
    images: tuple[Image, ...]
    sampling: Sampling
    # The request ends at this many tokens in all, or after a stop token.
    max_len: int
    stop_tokens: tuple[int, ...]
    isolation: Isolation | None = None
    # How many of `tokens` are output. Penalties and the grammar's state derive from them.
    generated: int = 0
    # No stop token is drawn before this many tokens are generated.
    min_tokens: int = 0
    # An llguidance grammar, which the API has checked, that the output must follow.
    grammar: str | None = None
    # Whether to send Scored. The prefix cache cannot serve such a prompt.
    score_prompt: bool = False
    # An opaque name for the caller's API key. It is empty on a server without keys.
    tenant: str = ""
    # Requests share cached work only if this is equal. It covers the tenant and the cache_salt.
    cache_scope: str = ""
    # A lower number is served earlier, as in vLLM.
    priority: int = 0
    # The arrival of its HTTP request's first choice. The choices have one fair share between them.
    parent: int | None = None
    # Never together with a grammar.
    token_rules: TokenRules | None = None
    # If the images go in batches: how many are in the first. Fetch announces the others.
    first_batch: int | None = None


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class About(Message, frozen=True):
    id: str


# Between the API and every actor.


class Abort(About, frozen=True):
    """Drop the request, and free all that it holds. There is no reply."""


class Started(About, frozen=True):
    """The model has begun to work on the request."""

    cached_tokens: int = 0


class Failed(About, frozen=True):
    code: FaultCode
    message: str
    # The cause is the death of the transfer actor.
    store_down: bool = False
    # The actor in which the failure arose. Empty means the sender.
    actor: str = ""

    @classmethod
    def by(cls, down: Down, id: str) -> "Failed":
        down = down.origin
        code, verb = _DOWN[down.reason]
        # A lost host also takes the request's workers down, so that is not only a store failure.
        store_down = down.role == "transfer" and down.reason != "unreachable"
        return cls(id, code, f"{down.who.name} {verb}: {down.detail}", store_down, down.who.name)

    @classmethod
    def on_device(cls, who: Identity, error: Exception, id: str) -> "Failed":
        message = f"{who.name} could not compute it: {type(error).__name__}: {error}"
        return cls(id, "device_error", message)


_DOWN: dict[str, tuple[FaultCode, str]] = {
    "crashed": ("actor_crashed", "crashed"),
    "silent": ("actor_hung", "hung"),
    "stalled": ("actor_hung", "hung"),
    "unreachable": ("actor_unreachable", "is unreachable"),
    "corrupt": ("device_error", "is corrupt"),
    "requested": ("shutting_down", "was stopped"),
}


class Audit(Message, frozen=True):
    """Asks for a StatusReport, and renews the named leases.

    Links keep their order, so a request that was sent before the Audit and is missing from the
    report is lost.
    """

    ids: list[str]


class Wait(StrEnum):
    STEP = "the next step"
    TURN = "its turn"
    GRAMMAR = "its grammar"
    KV_BLOCKS = "free KV blocks"
    STORE_SPACE = "space in the store"
    PEER = "another actor"


class RequestStatus(msgspec.Struct, frozen=True, array_like=True):
    id: str
    arrival: int
    wait: Wait
    # Any number that changes when the request moves on.
    progress: int = 0
    # A work thread has the request now. If that thread hangs, the supervisor detects it.
    working: bool = False
    holds_memory: bool = False


class StatusReport(Message, frozen=True):
    statuses: list[RequestStatus]
    # Rounds of work finished, and whether one is running.
    steps: int = 0
    busy: bool = False
    # The progress of its worker threads, which also moves within a round.
    ticks: int = 0


# Between the API and an encoder.


class ImageFile(msgspec.Struct, frozen=True):
    """An image as the client sent it, and how finely the model is to see it."""

    data: bytes
    # The request's own, if it differs from the model's.
    resolution: Framing | None = None
    low_detail: bool = False


class Measure(About, frozen=True):
    arrival: int
    images: list[ImageFile]


class Measured(About, frozen=True):
    # The digest and the layout of each.
    images: list[tuple[str, ImageLayout]]


class Embed(About, frozen=True):
    arrival: int
    store: Identity
    index: int
    digest: str
    image: ImageFile
    # The number of embedding rows in the image's layout.
    rows: int
    grid: tuple[int, int, int]
    # The request is a quarantined suspect, so the encoder works on nothing else meanwhile.
    alone: bool = False


class Embedded(About, frozen=True):
    pass


class ImageRefused(About, frozen=True):
    index: int
    reason: str


ToEncoder = Measure | Embed | Abort | Audit


# Between the API and an engine.


class Reserve(Message, frozen=True):
    request: Request


class Reserved(About, frozen=True):
    # Decode has the KV of this many leading tokens already.
    cached_tokens: int
    # It has the KV of so many more, but no recurrent state from which it could go on itself.
    further_kv_tokens: int = 0


class Prefill(Message, frozen=True):
    request: Request
    store: Identity
    # The KV before this position need not be transferred.
    skip: int


class Prefilled(About, frozen=True):
    """All the KV is in the store, or has been through it."""

    first: SampledToken


class Receive(About, frozen=True):
    store: Identity


class FirstToken(About, frozen=True):
    first: SampledToken


class Compute(About, frozen=True):
    """Decode is to prefill for itself. Only a request with images names a store."""

    store: Identity | None


class Fetch(About, frozen=True):
    """The store has what the engine still needs of so many of the request's first images."""

    store: Identity
    images: int


class Fetched(About, frozen=True):
    """The engine has its own copy of a batch. There is no such reply to the last batch."""

    # The engine has the KV of this many leading tokens, so it needs no image among them.
    computed: int


class Token(msgspec.Struct, frozen=True, array_like=True, gc=False):
    id: str
    token: int
    logprob: float
    finish: FinishReason | None
    top: tuple[tuple[int, float], ...] = ()


class Tokens(Message, frozen=True):
    """One message a step, for all of its requests."""

    tokens: list[Token]


class Scored(About, frozen=True):
    """The log-probabilities of the prompt's tokens from position `start` on; the first has none.

    They come chunk by chunk from whichever engine prefills, all before its Prefilled or Tokens.
    """

    start: int
    scores: list[SampledToken]


class GrammarFailed(About, frozen=True):
    """The grammar turned out to be too costly to follow. The request is at fault."""

    reason: str


class Preempted(About, frozen=True):
    """The request lost its blocks to other requests. The API takes it through the stages again."""


ToEngine = Reserve | Prefill | Receive | FirstToken | Compute | Fetch | Abort | Audit


# Between the API and the transfer actor.


class Lease(About, frozen=True):
    """Until its Abort, the request may keep these embeddings in the store, and pass KV through."""

    arrival: int
    # Bytes, by digest.
    embeddings: dict[str, int]
    # With an outside store: the lease is for what this host's workers read, not what they write.
    inbound: bool = False
    # If the images go in batches: the bytes that are reserved for any one of them. A further Lease
    # then exchanges the embeddings for the next batch's, and waits for no other request.
    window: int = 0


class Leased(About, frozen=True):
    # The digests that are not cached.
    missing: list[str]


class Route(About, frozen=True):
    """The request's segments go to this transfer actor, which has a lease for them."""

    sink: Identity
    # KV and embeddings have a route each.
    for_kv: bool


class Routed(About, frozen=True):
    pass


class Ship(About, frozen=True):
    """Send these embeddings through the outside store. KV is sent unasked."""

    digests: list[str]


class Item(msgspec.Struct, frozen=True, array_like=True):
    """Embeddings, or a chunk of KV, between two transfer actors."""

    key: str
    size: int
    # Of the key and the data, as their writer had them.
    checksum: int
    # How many ranks will get this chunk of KV. None for embeddings.
    readers: int | None


class Segment(About, frozen=True):
    """These bytes of an item lie in the outside store, under `name`. They come in order."""

    item: Item
    name: str
    offset: int
    length: int


class Collected(About, frozen=True):
    """The segment is needed no more."""

    name: str


class Delivered(About, frozen=True):
    """One image's embeddings have reached the destination."""


Reply = (
    Started
    | Failed
    | Measured
    | Embedded
    | ImageRefused
    | Reserved
    | Prefilled
    | Fetched
    | Preempted
    | Scored
    | GrammarFailed
    | Leased
    | Routed
    | Delivered
)
ToApi = Reply | Tokens | StatusReport


# From a worker to the supervisor, in `Working`.


class Work(msgspec.Struct, frozen=True):
    """One request's part in a step. It holds nothing of the prompt or of the images."""

    # The attempt's id, as in a subject.
    id: str
    # Its length so far, and the step's share of that: `count` tokens from `start` on.
    tokens: int = 0
    start: int = 0
    count: int = 0
    # (frames, rows, columns) of each image's layout
    grids: tuple[tuple[int, int, int], ...] = ()
