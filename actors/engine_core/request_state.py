"""A request while an engine holds it."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from actors.engine_core.kv_transfer.transfer_state import TransferState
from actors.engine_core.sequence import Sequence, State
from actors.engine_core.structured.matcher import MaskCursor
from actors.messages import RequestStatus, Wait, Work
from actors.stopwatch import Stopwatch
from npu.batch import Grid, Mask, PromptChunk, SampledToken, Scoring, SlotState
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Identity

_ANY_MASK = b"\x01"
_DECODING = State.DECODING
_WAITS = {
    State.WAITING: Wait.KV_BLOCKS,
    State.HELD: Wait.PEER,
    State.PROMPT: Wait.TURN,
    State.DECODING: Wait.STEP,
}


@dataclass(eq=False)
class EngineRequest(TransferState):
    sequence: Sequence
    owner: Identity
    link: Link
    # Its images' rows by digest, until the prompt is computed.
    embeddings: dict[str, memoryview] = field(default_factory=dict)
    # Fetches a later batch of images, and the position at which the latest batch begins.
    fetching: asyncio.Task[None] | None = None
    batch_start: int = 0
    # The token that follows the prompt, on its way from prefill to decode.
    first: SampledToken | None = None
    # Its place in its grammar or its token rules, from the time that it has blocks.
    cursor: MaskCursor | None = None
    started: bool = False
    # Times the request's current wait.
    watch: Stopwatch = field(default_factory=Stopwatch)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        request = self.sequence.request
        super().__init__(request.id)
        self._in_a_step = RequestStatus(
            request.id, request.arrival, Wait.STEP, working=True, holds_memory=True
        )

    def cancel(self) -> None:
        super().cancel()
        if self.fetching is not None:
            self.fetching.cancel()
            self.fetching = None

    def wake(self) -> None:
        self._changed.set()

    def drew_first(self, first: SampledToken) -> None:
        """Records the first token. From here on, the request waits only for the hand-over."""
        self.first = first
        self.watch.lap_us()
        self.wake()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Waits until the condition holds, or until the request ends and cancels the wait."""
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def request_status(self) -> RequestStatus:
        sequence = self.sequence
        if sequence.in_flight and sequence.state is _DECODING:
            return self._in_a_step  # as most are, so an audit builds nothing for them
        wait = Wait.PEER if sequence.awaits_images else _WAITS[sequence.state]
        return RequestStatus(
            self.id,
            sequence.request.arrival,
            Wait.GRAMMAR if sequence.paused else wait,
            progress=sequence.computed + sequence.deferred + self.shipped + len(self.embeddings),
            working=self.working > 0 or sequence.in_flight > 0 or sequence.paused,
            holds_memory=bool(sequence.blocks),
        )

    def work(self, count: int) -> Work:
        sequence = self.sequence
        grids = tuple(image.layout.grid for image in sequence.request.images)
        ahead = sequence.in_flight
        return Work(self.id, len(sequence.tokens) + ahead, sequence.computed + ahead, count, grids)

    def grids(self) -> tuple[Grid, ...]:
        grids: list[Grid] = []
        for image in self.sequence.request.images:
            if (layout := image.layout).time is None:
                grids.append((image.start + layout.spans[0][0], *layout.grid[1:]))
            else:
                grids[-1] += (layout.time,)
        return tuple(grids)

    def slot_state(self, slot: int) -> SlotState:
        sequence, request = self.sequence, self.sequence.request
        has_penalties = request.sampling.has_penalties
        return SlotState(
            slot,
            list(sequence.blocks),
            self.grids(),
            request.sampling,
            sequence.tokens[0 if has_penalties else -1 :],
            sequence.generated if has_penalties else 0,
            request.stop_tokens if sequence.generated < request.min_tokens else (),
            len(sequence.tokens) - sequence.generated + request.min_tokens,
        )

    def chunk(self, slot: int, count: int) -> PromptChunk:
        """The next `count` tokens of its prompt."""
        sequence = self.sequence
        start, end = sequence.computed, sequence.computed + count
        return PromptChunk(
            slot,
            sequence.tokens[start:end],
            start,
            end == len(sequence.tokens),
            list(self._rows(start, end)) if self.embeddings else (),
            self._scoring(start, end) if sequence.request.score_prompt else None,
        )

    def next_mask(self) -> Callable[[], Mask]:
        """The mask for the token after those in flight. The model's thread calls the result."""
        sequence, cursor = self.sequence, self.cursor
        assert cursor is not None
        output = sequence.generated + sequence.in_flight
        # Nobody reads the token of a request that has ended, so no step waits for its mask.
        return lambda: _ANY_MASK if sequence.state is State.GONE else cursor.mask_after(output)

    def _scoring(self, start: int, end: int) -> Scoring | None:
        request = self.sequence.request
        targets = request.tokens[start + 1 : min(end + 1, len(request.tokens) - request.generated)]
        return Scoring(targets, request.sampling.top_logprobs) if targets else None

    def _rows(self, start: int, end: int) -> Iterator[tuple[int, memoryview]]:
        for image in self.sequence.request.images:
            if image.end <= start or end <= image.start:
                continue
            data = self.embeddings[image.digest]
            row_bytes, row = data.nbytes // image.layout.rows, 0
            for offset, length in image.layout.spans:
                position = image.start + offset
                low, high = max(position, start), min(position + length, end)
                if low < high:
                    first = row + low - position
                    yield low - start, data[first * row_bytes : (first + high - low) * row_bytes]
                row += length
