"""A request while an engine holds it."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from actors.engine_core.kv_transfer.transfer_state import TransferState
from actors.engine_core.sequence import Sequence, State
from actors.engine_core.structured.matcher import GrammarCursor
from actors.messages import RequestStatus, Wait, Work
from actors.stopwatch import Stopwatch
from npu.batch import Chunk, Grid, LogitsConstraints, SampledToken, Scoring
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Identity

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
    # The token that follows the prompt, on its way from prefill to decode.
    first: SampledToken | None = None
    # Its place in its grammar, from the time that it has blocks.
    cursor: GrammarCursor | None = None
    started: bool = False
    # Runs since its present wait began.
    watch: Stopwatch = field(default_factory=Stopwatch)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        super().__init__(self.sequence.request.id)

    def wake(self) -> None:
        self._changed.set()

    def drew_first(self, first: SampledToken) -> None:
        """From here on, the request waits for the hand-over alone."""
        self.first = first
        self.watch.lap_us()
        self.wake()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Ends when the condition holds, or by the cancellation that comes with its end."""
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def request_status(self) -> RequestStatus:
        sequence = self.sequence
        return RequestStatus(
            self.id,
            sequence.request.arrival,
            Wait.GRAMMAR if sequence.paused else _WAITS[sequence.state],
            progress=sequence.computed + sequence.deferred + self.shipped + len(self.embeddings),
            working=self.working > 0 or sequence.paused,
            holds_room=bool(sequence.blocks),
        )

    def work(self, count: int) -> Work:
        sequence = self.sequence
        grids = tuple(image.layout.grid for image in sequence.request.images)
        return Work(self.id, len(sequence.tokens), sequence.computed, count, grids)

    def chunk(self, count: int) -> Chunk:
        """Its next `count` tokens, as the model takes them."""
        sequence = self.sequence
        start, end = sequence.computed, sequence.computed + count
        draws = end == len(sequence.tokens)
        return Chunk(
            sequence.tokens[start:end],
            start,
            sequence.blocks,
            sequence.request.sampling if draws else None,
            list(self._rows(start, end)) if self.embeddings else (),
            self._rules() if draws else None,
            self._scoring(start, end) if sequence.request.score_prompt else None,
            self._grids,
        )

    @cached_property
    def _grids(self) -> tuple[Grid, ...]:
        return tuple(
            (image.start + image.layout.spans[0][0], *image.layout.grid[1:])
            for image in self.sequence.request.images
        )

    def _rules(self) -> LogitsConstraints | None:
        sequence, request = self.sequence, self.sequence.request
        banned = request.stop_tokens if sequence.generated < request.min_tokens else ()
        mask = None if self.cursor is None else self.cursor.mask
        if banned or mask or request.sampling.adjusts_logits:
            return LogitsConstraints(sequence.tokens, sequence.generated, banned, mask)
        return None

    def _scoring(self, start: int, end: int) -> Scoring | None:
        request = self.sequence.request
        targets = request.tokens[start + 1 : min(end + 1, len(request.tokens) - request.generated)]
        return Scoring(targets, request.sampling.top_logprobs) if targets else None

    def _rows(self, start: int, end: int) -> Iterator[tuple[int, memoryview]]:
        for image in self.sequence.request.images:
            if (data := self.embeddings.get(image.digest)) is None:
                continue  # it lies within the cached prefix
            row_bytes, row = data.nbytes // image.layout.rows, 0
            for offset, length in image.layout.spans:
                position = image.start + offset
                low, high = max(position, start), min(position + length, end)
                if low < high:
                    first = row + low - position
                    yield low - start, data[first * row_bytes : (first + high - low) * row_bytes]
                row += length
