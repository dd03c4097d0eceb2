"""Decides which sequences get drafts, and how long. It has no say in which tokens come out."""

import logging
from collections import Counter

from actors.args import EngineArgs
from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.request_state import EngineRequest
from actors.engine_core.scheduler import Scheduler
from actors.engine_core.sequence import State
from actors.engine_core.slots import RequestBatch, Slots
from actors.engine_core.speculation import ngram
from actors.engine_core.speculation.drafter import Drafter
from actors.engine_core.speculation.estimates import Acceptance, Costs, Prices
from actors.engine_core.speculation.guesses import ENGINE_MEMORY, Guesses
from actors.engine_core.step import Outcome
from actors.engine_core.structured.mask_pool import MaskPool
from npu.batch import SPECULATIVE_ROWS, Batch, Draft

log = logging.getLogger(__name__)

Drafts = dict[EngineRequest, Draft]

# A larger batch keeps the device busy by itself, and so the host does nothing for its sequences.
MOST_SEQUENCES = SPECULATIVE_ROWS // 2
# After a failure, such as a refused allocation, so many steps have no drafts.
_PAUSE_STEPS = 256
# A step with drafts overlaps no other. That is worth it for so many further tokens a sequence.
_WORTH_THE_OVERLAP = 0.75
# A lookup costs nothing, so it takes a draft model's place if it promises so many tokens.
_BETTER_THAN_A_MODEL = 1.5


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
        self._acceptance, self._costs = Acceptance(ngram.prior, ENGINE_MEMORY), Costs()
        self._lookups: dict[EngineRequest, tuple[ngram.NgramLookup, Guesses]] = {}
        self._drafter: Drafter | None = None
        if self._conf.method in ("draft", "mtp"):
            self._drafter = Drafter(args, model_worker, leader, scheduler, slots, self._costs)
        self._paused_for = 0
        self.counters = Counter[str]()

    async def open(self) -> None:
        if self._drafter is not None:
            await self._drafter.open()

    def wants_step(self) -> bool:
        """Whether drafts are likely to gain more than the overlap of the next step would."""
        if not self._is_possible(sequences := len(self._scheduler.holders)):
            return False
        requests, prices = list(filter(self._may_draft, self._slots.of)), self._costs.prices()
        if self._drafter is not None and self._drafter.worth_drafting(requests, prices):
            return True
        chances = (
            self._look_up(each, prices).chances[each.sequence.in_flight :] for each in requests
        )
        return sum(map(sum, chances)) > _WORTH_THE_OVERLAP * sequences

    async def propose(self, batch: RequestBatch) -> Drafts:
        """The drafts for a step of these requests, some of which may end meanwhile.

        The step must be prepared before the event loop runs anything else.
        """
        if not self._is_possible(len(batch)):
            return {}
        if any(request.sequence.state is not State.DECODING for request, _ in batch):
            return {}  # a prompt takes whatever a step has to spare
        prices, rows = self._costs.prices(), self._most_rows - len(batch)
        guesses = {each: self._look_up(each, prices) for each, _ in batch if self._may_draft(each)}
        if self._drafter is not None:
            left = [each for each in guesses if sum(guesses[each].chances) < _BETTER_THAN_A_MODEL]
            for request, drafted in (await self._ask(self._drafter, left, rows, prices)).items():
                guesses[request] = max(drafted, guesses[request], key=lambda it: sum(it.chances))
        return self._choose(guesses, rows, prices)

    def observe(self, batch: Batch, outcomes: list[Outcome], seconds: float) -> None:
        """Learns from a step that has succeeded."""
        self._paused_for = max(self._paused_for - 1, 0)
        if batch.prompts or not self._is_possible(len(batch)):
            return
        if self._drafter is not None:
            self._drafter.idle_steps += 1
        counts = [len(each) if isinstance(each, list) else 0 for each in outcomes]
        self._costs.observe(batch.rows, seconds, sum(counts))
        for draft, count in zip(batch.drafts, counts, strict=False):
            if draft.tokens and count:
                self.counters.update(drafts=1, draft_tokens=len(draft.tokens))
                self.counters.update(accepted_tokens=count - 1)
                self.counters.update(f"accepted_at_{at}" for at in range(count - 1))

    def pause(self) -> None:
        self._paused_for = _PAUSE_STEPS

    def release(self, request: EngineRequest) -> None:
        self._lookups.pop(request, None)
        if self._drafter is not None:
            self._drafter.release(request)

    def _is_possible(self, sequences: int) -> bool:
        is_on = self._conf.method != "none" and not self._paused_for
        return is_on and sequences <= MOST_SEQUENCES

    def _may_draft(self, request: EngineRequest) -> bool:
        """A suspect's steps must repeat those in which an actor died."""
        sequence, cursor = request.sequence, request.cursor
        if sequence.state is not State.DECODING or sequence.request.isolation is not None:
            return False
        return cursor is None or cursor.can_look_ahead

    def _look_up(self, request: EngineRequest, prices: Prices) -> Guesses:
        if request not in self._lookups:
            lookup = ngram.NgramLookup(self._conf.min_match)
            self._lookups[request] = lookup, Guesses(self._acceptance)
        lookup, guesses = self._lookups[request]
        guesses.restart(request.sequence.tokens)
        lookup.guess(request.sequence.tokens, guesses, self._conf.max_tokens, prices.row)
        return guesses

    async def _ask(
        self, drafter: Drafter, requests: list[EngineRequest], rows: int, prices: Prices
    ) -> dict[EngineRequest, Guesses]:
        if (rows := self._scheduler.most_draft_tokens(rows)) <= 0:
            return {}
        requests, most = drafter.worth_drafting(requests, prices), min(self._conf.max_tokens, rows)
        room = {each: self._scheduler.make_room(each.sequence, most) for each in requests}
        if not (room := {each: count for each, count in room.items() if count}):
            return {}
        if isinstance(guesses := await drafter.guess(room, rows, prices), Exception):
            log.warning("a draft's step failed (%r); %d steps go without", guesses, _PAUSE_STEPS)
            self.pause()
            return {}
        return guesses

    def _choose(self, guesses: dict[EngineRequest, Guesses], rows: int, prices: Prices) -> Drafts:
        """Gives the spare rows to the likeliest guesses, of those that are worth a row."""
        worthy = [
            (chance, request)
            for request, own in guesses.items()
            for chance in own.chances
            if chance > prices.row and request.sequence.state is State.DECODING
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
