"""Guesses with a draft model, or with the model's MTP head, one small step for each token.

The draft samples with the request's own seed. So where the two models agree on the probabilities,
they also draw the same token, at any temperature.
"""

import math
import time
from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from actors.args import EngineArgs
from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.request_state import EngineRequest
from actors.engine_core.scheduler import Scheduler
from actors.engine_core.sequence import State
from actors.engine_core.slots import Slots
from actors.engine_core.speculation.draft_cache import TAG_BYTES, DraftCache
from actors.engine_core.speculation.estimates import Acceptance, Costs, Prices
from actors.engine_core.speculation.guesses import ANY_GRADE, ENGINE_MEMORY, Guesses
from actors.engine_core.step import attempt
from npu.batch import Batch, PromptChunk, SampledToken, SlotState

# A guess's grade is the place among these of the probability that the draft gave it.
_GRADES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9)
_PRIOR = {ANY_GRADE: 0.6, 0: 0.25, 1: 0.4, 2: 0.5, 3: 0.62, 4: 0.75, 5: 0.85, 6: 0.95}
# A draft that does not pay is still tried once in so many steps, to learn when it does again.
_TRIAL_INTERVAL = 32
# A draft model catches up on a prompt with at most this share of a step's tokens at a time.
_CATCH_UP_SHARE = 4
# It does not begin, unless the request may yet have an output token for so many of the prompt's.
_PROMPT_TOKENS_PER_OUTPUT = 64


@dataclass(eq=False)
class _Stream:
    guesses: Guesses
    # The leading tokens whose KV the draft has, and the tokens that it has computed after those.
    known: int = 0
    computed: list[int] = field(default_factory=list)
    # How many blocks the draft's slot has. None until it is assigned.
    blocks_sent: int | None = None
    # The most guesses of the current draft.
    most: int = 0
    gave_nan: bool = False


class Drafter:
    def __init__(
        self,
        args: EngineArgs,
        model_worker: ModelWorker,
        leader: Leader,
        scheduler: Scheduler,
        slots: Slots,
        costs: Costs,
    ) -> None:
        self._args, self._model_worker, self._leader = args, model_worker, leader
        self._scheduler, self._slots, self._costs = scheduler, slots, costs
        self._text = (args.model.draft or args.model).text
        self._acceptance = Acceptance(_PRIOR.__getitem__, ENGINE_MEMORY)
        self._streams: dict[EngineRequest, _Stream] = {}
        # An MTP head has none, since the model's own steps write its KV.
        self._cache: DraftCache | None = None
        # The engine's steps since the draft last ran.
        self.idle_steps = 0

    async def open(self) -> None:
        if self._args.model.draft is not None:
            tags = await self._model_worker.new_index("draft", self._args.num_blocks * TAG_BYTES)
            self._cache = DraftCache(tags, self._args.model.block_size, self._scheduler.hash_of)

    def worth_drafting(self, requests: list[EngineRequest], prices: Prices) -> list[EngineRequest]:
        """Those of the requests for which the draft should run now."""
        streams = {each: self._stream(each) for each in requests}
        streams = {each: own for each, own in streams.items() if self._can_draft(each, own)}
        if self.idle_steps >= _TRIAL_INTERVAL:
            return list(streams)
        gains = {each: own.guesses.first_chance() - prices.row for each, own in streams.items()}
        gains = {each: gain for each, gain in gains.items() if gain > 0}
        return list(gains) if sum(gains.values()) > prices.draft_step else []

    async def guess(
        self, most: Mapping[EngineRequest, int], rows: int, prices: Prices
    ) -> dict[EngineRequest, Guesses] | Exception:
        """Up to so many guesses for each request, which has blocks for them, and `rows` in all."""
        self.idle_steps = 0
        batch, streams = Batch(is_draft=True), dict[int, _Stream]()
        budget = self._args.engine.batch_tokens_on(self._args.model.device) // _CATCH_UP_SHARE
        for request, count in most.items():
            stream = streams[self._slots.of[request]] = self._streams[request]
            stream.most = min(count, self._text.max_positions - len(request.sequence.tokens))
            budget -= self._add_chunk(request, stream, batch, budget)
        subject = next(iter(most)).id if len(most) == 1 else ""
        job = partial(attempt, self._run, batch, streams, rows, prices, subject)
        if isinstance(
            error := await self._model_worker.worker.run(job, subject=subject), Exception
        ):
            self._streams.clear()
            return error
        guesses = {}
        for request in most:
            if request.sequence.state is State.DECODING:
                self._settle(request, stream := self._streams[request])
                guesses[request] = stream.guesses
        return guesses

    def release(self, request: EngineRequest) -> None:
        self._streams.pop(request, None)

    def _stream(self, request: EngineRequest) -> _Stream:
        if (stream := self._streams.get(request)) is None:
            stream = self._streams[request] = _Stream(Guesses(self._acceptance))
            if self._cache is not None:
                stream.known = self._cache.skip(request.sequence, 0)
        return stream

    def _can_draft(self, request: EngineRequest, stream: _Stream) -> bool:
        sequence = request.sequence
        length = len(sequence.tokens)
        # An MTP head starts from the hidden state that the slot's last step has left.
        if not self._slots.is_current(request) or stream.gave_nan:
            return False
        behind = 0 if self._cache is None else length - stream.known
        output = min(sequence.request.max_len, self._text.max_positions) - length - 1
        return output * _PROMPT_TOKENS_PER_OUTPUT > behind

    def _add_chunk(self, request: EngineRequest, stream: _Stream, batch: Batch, budget: int) -> int:
        """Adds the tokens that the draft lacks, or as many as the budget allows. Counts them."""
        sequence, slot = request.sequence, self._slots.of[request]
        stream.guesses.restart(tokens := sequence.tokens)
        if stream.blocks_sent is None:
            batch.assigned.append(self._slot_state(request, slot))
        else:
            batch.grown += [(slot, block) for block in sequence.blocks[stream.blocks_sent :]]
        stream.blocks_sent = len(sequence.blocks)
        if self._cache is None:
            stream.known = len(tokens) - 1
        else:
            self._settle(request, stream)
            stream.known = self._cache.skip(sequence, stream.known)
        # Two tokens are the least: after a draft that was accepted whole, it lacks so many.
        start, end = stream.known, min(stream.known + max(budget, 2), len(tokens))
        draws = end == len(tokens)
        if self._cache is not None:
            self._cache.forget(sequence, start, end + stream.most * draws)
        stream.computed = tokens[start:end]
        # The two models may pad their vocabularies differently, or add different tokens.
        own = [token if token < self._text.vocab else 0 for token in stream.computed]
        batch.prompts.append(PromptChunk(slot, own, start, draws))
        return end - start

    def _slot_state(self, request: EngineRequest, slot: int) -> SlotState:
        """A draft model takes no images. It reads their placeholders as text."""
        sampling = request.sequence.request.sampling
        bias = {id: value for id, value in sampling.logit_bias.items() if id < self._text.vocab}
        # The draft's slot never learns which of its guesses were accepted, so it counts none.
        sampling = replace(sampling, presence_penalty=0, frequency_penalty=0, repetition_penalty=1)
        sampling = replace(sampling, logit_bias=bias, top_logprobs=0)
        grids = request.grids() if self._cache is None else ()
        return SlotState(slot, list(request.sequence.blocks), grids, sampling)

    def _settle(self, request: EngineRequest, stream: _Stream) -> None:
        """Counts as known what the draft has computed, as far as the sequence has those tokens."""
        if self._cache is None:
            return
        sequence, start = request.sequence, stream.known
        if stream.gave_nan:
            self._cache.forget(sequence, 0, len(sequence.tokens))
            return
        # The last token is left for the draft's next step, which needs its logits.
        actual = sequence.tokens[
            start : min(start + len(stream.computed), len(sequence.tokens) - 1)
        ]
        count = next(
            (i for i, each in enumerate(actual) if each != stream.computed[i]), len(actual)
        )
        stream.known, stream.computed = start + count, stream.computed[count:]
        self._cache.remember(sequence, start, stream.known)

    # On the model's thread.

    def _run(
        self, batch: Batch, streams: dict[int, _Stream], rows: int, prices: Prices, subject: str
    ) -> None:
        with self._model_worker.drafting_runner.decoding():
            while True:
                chunks, rows = self._next_chunks(batch, streams, subject), rows - batch.draws
                chances = (streams[chunk.slot].guesses.chance_of_next() for chunk in chunks)
                worthy = [
                    each for each in zip(chances, chunks, strict=True) if each[0] > prices.row
                ]
                worthy = sorted(worthy, key=lambda each: -each[0])[: max(rows, 0)]
                if sum(chance - prices.row for chance, _ in worthy) <= prices.draft_step:
                    return
                batch = Batch(prompts=[chunk for _, chunk in worthy], is_draft=True)
                for chunk in batch.prompts:
                    streams[chunk.slot].computed += chunk.tokens

    def _next_chunks(
        self, batch: Batch, streams: dict[int, _Stream], subject: str
    ) -> list[PromptChunk]:
        """Runs a step, and adds its guesses. Returns them as chunks, where a draft may go on."""
        chunks = []
        for chunk, drawn in zip(batch.prompts, self._step(batch, subject), strict=True):
            stream = streams[chunk.slot]
            for guess in drawn:
                stream.gave_nan = math.isnan(guess.logprob)
                if not stream.gave_nan and guess.token < self._args.model.text.vocab:
                    stream.guesses.add(guess.token, bisect(_GRADES, math.exp(guess.logprob)))
                    if len(stream.guesses.tokens) < stream.most:
                        chunks.append(PromptChunk(chunk.slot, [guess.token], chunk.end, draws=True))
        return chunks

    def _step(self, batch: Batch, subject: str) -> list[list[SampledToken]]:
        runner, began = self._model_worker.drafting_runner, time.perf_counter()
        if self._cache is None:  # all ranks have a share of an MTP head
            self._leader.announce(batch, subject, keeps_running=False)
        drawn = runner.collect(runner.launch(batch))
        if batch.rows <= 2 * len(batch):
            self._costs.observe_draft_step(time.perf_counter() - began)
        return drawn
