"""Takes one request through the stages."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from actors.api.errors import ApiError, Fault
from actors.api.generation.output import ChoiceOutput
from actors.api.generation.replies import expect
from actors.api.generation.tensor_route import Encodings, TensorRoute
from actors.api.health.quarantine import Quarantine
from actors.api.inputs.query import Prompt
from actors.api.inputs.request import Length
from actors.api.inputs.tenancy import in_epoch, scoped_digest
from actors.api.lifecycle.attempt import Attempt, Replica, Rerouted, new_attempt, recorded
from actors.api.lifecycle.prefix_key import PrefixKey
from actors.api.lifecycle.request_state import RequestState
from actors.api.routing.fair_queue import FairQueue
from actors.api.routing.router import Router
from actors.args import ApiArgs
from actors.messages import (
    Compute,
    FirstToken,
    Image,
    Measure,
    Measured,
    Prefill,
    Prefilled,
    Receive,
    Request,
    Reserve,
    Reserved,
    Token,
)

MAX_MOVES = 2
# So many tokens are sooner computed again than waited for, or handed over.
_SHORT_TOKENS = 256
_RESUMABLE = ("actor_crashed", "actor_hung", "actor_unreachable", "request_lost", "transfer_failed")


class Pipeline:
    def __init__(
        self, args: ApiArgs, router: Router, quarantine: Quarantine, epochs: Mapping[str, int] = {}
    ) -> None:
        """`epochs` are those of `Corruption`, which keeps them current."""
        self._epochs = epochs
        self._args = args
        self._router = router
        self._quarantine = quarantine
        self._encodings: Encodings = {}
        self._fair_queue = FairQueue()
        # By the first choice of an HTTP request.
        self._turns = WeakKeyDictionary[RequestState, asyncio.Lock]()

    async def run(self, state: RequestState, answer: ChoiceOutput) -> None:
        """Completes `answer`, or raises ApiError.

        However it ends, the actors hold nothing for it.
        """
        resume, rerouted = self._args.router.on_failure == "resume", False
        faults: set[object] = set()
        while answer.finish_reason is None:  # once more after each preemption
            state.resumed = bool(faults) or state.started or (resume and rerouted)
            state.isolation = self._quarantine.check(state.content_hash)
            state.generated = len(answer.tokens)
            try:
                with recorded(state.timeline):
                    async with new_attempt(state) as attempt, AsyncExitStack() as turn:
                        await self._generate(attempt, answer, turn)
            except Rerouted:
                rerouted = True
                continue
            except Fault as fault:
                self._quarantine.check(state.content_hash)
                if fault.store_down and not attempt.has_data_in_store:
                    continue  # the request has lost no work
                if fault.code == "shutting_down":
                    continue  # a replica was stopped on purpose
                # A keeper's workers are reported down one by one, so one death may strike twice.
                faults.add(fault.death or attempt.id)
                state.lost_decode = attempt.decode or state.lost_decode
                if not (resume and fault.code in _RESUMABLE and len(faults) <= MAX_MOVES):
                    fault.retry_after_s = self._router.retry_after_s()
                    raise
        self._quarantine.absolve(state.content_hash)

    async def lay_out(
        self, attempt: Attempt, prompt: Prompt
    ) -> tuple[list[int], tuple[Image, ...]]:
        """The prompt's tokens with its images in their places."""
        state = attempt.request
        if prompt.images and not prompt.layouts:
            encoder = await self._router.least_loaded("encoder", state)
            measure = Measure(attempt.id, state.arrival, prompt.image_files)
            await attempt.give(encoder, measure, "the layout of its images")
            prompt.layouts = (await expect(attempt, Measured, prompt)).images
        state.has_images = bool(prompt.images)
        scope = in_epoch(prompt.cache_scope, self._epochs.get("encoder", 0))
        tokens, placed = list(prompt.runs[0]), []
        for (digest, layout), run in zip(prompt.layouts, prompt.runs[1:], strict=True):
            placed.append(Image(scoped_digest(scope, digest), len(tokens), layout))
            tokens += [*layout.tokens, *run]
        return tokens, tuple(placed)

    async def _generate(self, attempt: Attempt, answer: ChoiceOutput, turn: AsyncExitStack) -> None:
        """Returns when the answer is complete. Raises Rerouted if decode preempts the request."""
        state, query, prompt = attempt.request, answer.query, answer.query.prompt
        attempt.generates = True
        # Before any heavy work, so that a prompt that is too long is refused for free.
        tokens, images = await self.lay_out(attempt, prompt)
        prompt_tokens = len(tokens)
        tokens += answer.tokens
        request = Request(
            id=attempt.id,
            arrival=state.arrival,
            tokens=tokens,
            images=images,
            sampling=query.sampling,
            max_len=self._max_len(prompt, query.length),
            stop_tokens=query.stop_tokens,
            isolation=state.isolation,
            generated=len(answer.tokens),
            min_tokens=query.length.min_tokens,
            grammar=prompt.grammar,
            token_rules=prompt.token_rules,
            score_prompt=prompt.wants_scores and len(prompt.scores) < prompt_tokens - 1,
            tenant=state.tenant,
            cache_scope=in_epoch(prompt.cache_scope, self._epochs.get("prefill", 0)),
            priority=query.priority,
            parent=state.siblings[0].arrival,
        )
        with self._fair_queue.place(state, prompt.image_tokens) as order:
            tensor_route = TensorRoute(
                self._args, self._router, self._encodings, attempt, prompt, order
            )
            if images:
                request = replace(request, first_batch=tensor_route.plan(images))
                if request.first_batch is not None:
                    await self._take_turn(state, turn)
                await tensor_route.embed()

        prefix_key = PrefixKey()
        if self._router.policy.follows_prefix_keys:
            block_size = self._args.model.block_size
            prefix_key = PrefixKey.of_prompt(
                request.tokens, images, block_size, request.cache_scope
            )
        heirs = []
        if (dead := state.lost_decode) is not None:
            heirs = await self._router.heir_of(dead, state, waits=len(tokens) > _SHORT_TOKENS)
        decode = self._router.choose(heirs or await self._router.ready("decode", state), prefix_key)
        await attempt.give(decode, Reserve(request), "free KV blocks")
        reserved = await expect(attempt, Reserved, prompt)
        state.used_caches(reserved.cached_tokens)

        # A resumed request whose KV has survived has no use for prefill.
        kept = reserved.cached_tokens if state.lost_decode else 0
        is_kept = kept > 0 and len(tokens) - kept <= _SHORT_TOKENS
        if not is_kept and (prefill := self._prefill_for(request, prefix_key)):
            attempt.claim(prefill)
            source, sink = await tensor_route.open_route(prefill, decode)
            decode.link.post(Receive(attempt.id, sink))
            work = Prefill(request, source, reserved.cached_tokens + reserved.further_kv_tokens)
            await attempt.give(prefill, work, "its prefill")
            await tensor_route.feed(prefill)
            prefilled = await expect(attempt, Prefilled, prompt)
            decode.link.post(FirstToken(attempt.id, prefilled.first))
            attempt.wait_on(decode, "the last of its KV")
        else:
            decode.link.post(Compute(attempt.id, await tensor_route.bring_embeddings(decode)))
            attempt.wait_on(decode, "its prefill")
            await tensor_route.feed(decode)

        while answer.finish_reason is None:
            token = await expect(attempt, Token, prompt)
            if len(answer.tokens) == request.generated:
                state.lost_decode, attempt.decode = None, decode.who
                tensor_route.release()
                await turn.aclose()
            state.waiting_for = "its next token"
            answer.append(token)
            if answer.enforce_thinking_budget(request.max_len - prompt_tokens):
                raise Rerouted  # the next attempt goes on after the closing tag

    async def _take_turn(self, state: RequestState, turn: AsyncExitStack) -> None:
        """One choice at a time sends images in batches, and the next finds the prompt cached.

        Side by side, each would compute a batch while the others waited for theirs.
        """
        lock = self._turns.setdefault(state.siblings[0], asyncio.Lock())
        with state.waiting_here("another choice's prefill"):
            await turn.enter_async_context(lock)

    def _prefill_for(self, request: Request, prefix_key: PrefixKey) -> Replica | None:
        """A prefill replica, or None.

        A request never waits for one, since decode can prefill too.
        """
        fits = len(request.tokens) <= self._args.prefill_capacity
        candidates = self._router.candidates("prefill") if fits else []
        return self._router.choose(candidates, prefix_key) if candidates else None

    def _max_len(self, prompt: Prompt, length: Length) -> int:
        """The request's token limit. Refuses at once a request that could never finish."""
        args, prompt_tokens = self._args, prompt.length
        limit = min(args.max_len, args.decode_capacity)
        cap = args.api.max_output_tokens or limit
        asked = length.min_tokens if length.max_tokens is None else length.max_tokens
        # An engine samples at least one token.
        needed = prompt_tokens + max(1, min(asked, args.api.max_output_tokens or asked))
        if needed <= limit:
            if length.max_tokens is not None:
                return needed
            return min(limit, prompt_tokens + min(length.default_tokens or cap, cap))
        if needed > args.max_len:
            bound = f"This model's maximum context length is {args.max_len} tokens"
        else:
            bound = f"The server's KV cache holds {limit} tokens (engine.kv_cache_mb)"
        parts = f"{prompt.param} and tools," if prompt.has_tools else prompt.param
        answer_param = "min_tokens" if length.max_tokens is None else length.param
        raise ApiError(
            400,
            f"{bound}, and the request needs {needed}: {prompt_tokens} in the {parts} and "
            f"{needed - prompt_tokens} for the answer",
            code="context_length_exceeded",
            param=prompt.param if prompt_tokens >= limit else answer_param,
        )
