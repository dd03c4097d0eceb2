"""Decides which sequences get drafts, and how long. It has no say in which tokens come out."""

from collections import Counter
from dataclasses import dataclass

from actors.args import EngineArgs
from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.request_state import EngineRequest
from actors.engine_core.scheduler import Scheduler
from actors.engine_core.sequence import State
from actors.engine_core.slots import RequestBatch, Slots
from actors.engine_core.speculation import ngram
from actors.engine_core.speculation.estimates import Acceptance, Costs
from actors.engine_core.speculation.guesses import Guesses
from actors.engine_core.step import Outcome
from actors.engine_core.structured.mask_pool import MaskPool
from npu.batch import SPECULATIVE_ROWS, Batch, Draft

Drafts = dict[EngineRequest, Draft]

# A larger batch keeps the device busy by itself, and so the host does nothing for its sequences.
MOST_SEQUENCES = SPECULATIVE_ROWS // 2
# After a failure, such as a refused allocation, so many steps have no drafts.
PAUSE_STEPS = 256
_ENGINE_MEMORY = 512
# A step with drafts overlaps no other. That is worth it for so many further tokens a sequence.
_WORTH_THE_OVERLAP = 0.75


@dataclass
class _Stream:
    guesses: Guesses
    lookup: ngram.NgramLookup


class Speculator:
    def __init__(
        self,
        args: EngineArgs,
        model_worker: ModelWorker,
        leader: Leader,
        scheduler: Scheduler,
        slots: Slots,
        masks: MaskPool,
    ) -> None:
        self._conf = args.speculation
        self._scheduler, self._slots, self._masks = scheduler, slots, masks
        self._most_rows = min(SPECULATIVE_ROWS, args.engine.batch_tokens_on(args.model.device))
        self._acceptance, self._costs = Acceptance(ngram.prior, _ENGINE_MEMORY), Costs()
        self._streams: dict[EngineRequest, _Stream] = {}
        self._paused_for = 0
        self.counters = Counter[str]()

    def wants_step(self) -> bool:
        """Whether drafts are likely to gain more than the overlap of the next step would."""
        if not self._is_possible(len(self._scheduler.holders)):
            return False
        gain, price = 0.0, self._costs.prices().row
        for request in filter(self._may_draft, self._slots.of):
            chances = self._look_up(request, self._conf.draft_tokens, price).chances
            gain += sum(chances[request.sequence.in_flight :])
        return gain > _WORTH_THE_OVERLAP * len(self._scheduler.holders)

    async def propose(self, requests: RequestBatch) -> Drafts:
        """The drafts for a step of these requests, which is to be launched next."""
        if not self._is_possible(len(requests)):
            return {}
        if any(request.sequence.state is not State.DECODING for request, _ in requests):
            return {}  # a prompt takes whatever a step has to spare
        price = self._costs.prices().row
        guesses = {
            request: self._look_up(request, self._conf.draft_tokens, price)
            for request, _ in requests
            if self._may_draft(request)
        }
        return self._choose(guesses, self._most_rows - len(requests), price)

    def observe(self, batch: Batch, outcomes: list[Outcome], seconds: float) -> None:
        """Learns from a step that has succeeded."""
        self._paused_for = max(self._paused_for - 1, 0)
        if batch.prompts or not self._is_possible(len(batch)):
            return
        counts = [len(each) if isinstance(each, list) else 0 for each in outcomes]
        self._costs.observe(batch.rows, seconds, sum(counts))
        for draft, count in zip(batch.drafts, counts, strict=False):
            if draft.tokens and count:
                self.counters.update(drafts=1, draft_tokens=len(draft.tokens))
                self.counters.update(accepted_tokens=count - 1)
                self.counters.update(f"accepted_at_{at}" for at in range(count - 1))

    def pause(self) -> None:
        self._paused_for = PAUSE_STEPS

    def release(self, request: EngineRequest) -> None:
        self._streams.pop(request, None)

    def _is_possible(self, sequences: int) -> bool:
        is_on = self._conf.method in ("ngram", "draft", "mtp") and not self._paused_for
        return is_on and sequences <= MOST_SEQUENCES

    def _may_draft(self, request: EngineRequest) -> bool:
        """A suspect's steps must repeat those in which an actor died."""
        sequence, cursor = request.sequence, request.cursor
        if sequence.state is not State.DECODING or sequence.request.isolation is not None:
            return False
        return cursor is None or cursor.can_look_ahead

    def _look_up(self, request: EngineRequest, most: int, price: float) -> Guesses:
        if (stream := self._streams.get(request)) is None:
            lookup = ngram.NgramLookup(self._conf.min_match)
            stream = self._streams[request] = _Stream(Guesses(self._acceptance), lookup)
        stream.guesses.restart(request.sequence.tokens)
        stream.lookup.guess(request.sequence.tokens, stream.guesses, most, price)
        return stream.guesses

    def _choose(self, guesses: dict[EngineRequest, Guesses], rows: int, price: float) -> Drafts:
        """Gives the spare rows to the likeliest guesses, of those that are worth a row."""
        worthy = [
            (chance, request)
            for request, own in guesses.items()
            for chance in own.chances
            if chance > price
        ]
        if not worthy:
            return {}
        worthy.sort(key=lambda each: -each[0])
        rows = max(self._scheduler.most_draft_tokens(rows), 0)
        drafts = {}
        for request, count in Counter(request for _, request in worthy[:rows]).items():
            if count := self._scheduler.make_room(request.sequence, count):
                draft = drafts[request] = Draft(guesses[request].tokens[:count])
                if request.cursor is not None:
                    draft.masks = self._masks.look_ahead(request.cursor, draft.tokens)
        return drafts
