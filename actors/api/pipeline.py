"""The way of one request through the stages."""

from typing import TypeVar

from actors.api.answer import Answer
from actors.api.errors import ApiError, Fault
from actors.api.flight import Flight, Replica
from actors.api.quarantine import Quarantine
from actors.api.query import Prompt
from actors.api.request.options import Length
from actors.api.router import Router
from actors.args import ApiArgs
from actors.messages import (
    Compute,
    Embed,
    Embedded,
    FirstToken,
    GrammarFailed,
    Image,
    ImageRefused,
    Lease,
    Leased,
    Measure,
    Measured,
    Preempted,
    Prefill,
    Prefilled,
    Receive,
    Reply,
    Request,
    Reserve,
    Reserved,
    Scored,
    Token,
)

T = TypeVar("T")

MAX_MOVES = 2
_RESUMABLE = ("actor_crashed", "actor_hung", "actor_unreachable", "request_lost", "transfer_failed")


class Pipeline:
    def __init__(self, args: ApiArgs, router: Router, quarantine: Quarantine) -> None:
        self._args = args
        self._router = router
        self._quarantine = quarantine
        # The encoder that is at work on each image, and the attempt that gave it the work.
        self._encoding: dict[str, tuple[Replica, str]] = {}

    async def run(self, flight: Flight, answer: Answer) -> None:
        """Completes `answer`, or raises ApiError. Either way, or if cancelled, it holds nothing."""
        moves = 0
        while answer.finish_reason is None:  # once more after each preemption
            flight.alone = self._quarantine.check(flight.content_hash)
            try:
                async with flight.attempt():
                    await self._generate(flight, answer)
            except Fault as fault:
                self._quarantine.check(flight.content_hash)
                if fault.store_down and not flight.has_data_in_store:
                    continue  # it has lost nothing
                moves += 1
                resume = self._args.router.on_failure == "resume"
                if not (resume and fault.code in _RESUMABLE and moves <= MAX_MOVES):
                    raise
        self._quarantine.absolve(flight.content_hash)

    async def lay_out(self, flight: Flight, prompt: Prompt) -> tuple[list[int], tuple[Image, ...]]:
        """The prompt's tokens with its images in their places. Runs in an attempt."""
        if prompt.images and not prompt.layouts:
            encoder = await self._router.pick("encoder", flight)
            images = [image.data for image in prompt.images]
            measure = Measure(flight.id, flight.arrival, images, prompt.resolution)
            await flight.give(encoder, measure, "the layout of its images")
            prompt.layouts = (await _expect(flight, Measured, prompt)).images
        tokens, placed = list(prompt.runs[0]), []
        for (digest, layout), run in zip(prompt.layouts, prompt.runs[1:], strict=True):
            placed.append(Image(digest, len(tokens), layout))
            tokens += [*layout.tokens, *run]
        return tokens, tuple(placed)

    async def _generate(self, flight: Flight, answer: Answer) -> None:
        """Returns when the answer is complete, or when decode has preempted the request."""
        query, prompt = answer.query, answer.query.prompt
        # Before any heavy work, so that a prompt that is too long is refused for free.
        tokens, images = await self.lay_out(flight, prompt)
        request = Request(
            id=flight.id,
            arrival=flight.arrival,
            tokens=tokens + answer.tokens,
            images=images,
            sampling=query.sampling,
            max_len=self._max_len(prompt, query.length),
            stop_tokens=query.stop_tokens,
            alone=flight.alone,
            generated=len(answer.tokens),
            min_tokens=query.length.min_tokens,
            grammar=prompt.grammar,
            score_prompt=prompt.wants_scores and len(prompt.scores) < len(tokens) - 1,
        )
        store = await self._embed(flight, prompt, request) if request.images else None

        decode = await self._router.pick("decode", flight)
        await flight.give(decode, Reserve(request), "free KV blocks")
        reserved = await _expect(flight, Reserved, prompt)

        if store is None and self._prefill_for(request):
            store, _ = await self._lease(flight, prompt, {})
        if store is not None and (prefill := self._prefill_for(request)):
            decode.link.post(Receive(flight.id, store.who))
            work = Prefill(request, store.who, reserved.cached_tokens)
            await flight.give(prefill, work, "its prefill")
            prefilled = await _expect(flight, Prefilled, prompt)
            decode.link.post(FirstToken(flight.id, prefilled.first))
            flight.wait_on(decode, "the last of its KV")
        else:
            decode.link.post(Compute(flight.id, store.who if store else None))
            flight.wait_on(decode, "its prefill")

        while not isinstance(token := await _next(flight, prompt), Preempted):
            assert isinstance(token, Token)
            if store is not None:
                flight.release(store)
                store = None
            flight.waiting_for = "its next token"
            answer.append(token)
            if answer.finish_reason is not None:
                return

    async def _embed(self, flight: Flight, prompt: Prompt, request: Request) -> Replica:
        """Gets the embeddings of all its images into the store, and returns that."""
        row_bytes = self._args.model.embedding_bytes_per_token
        sizes = {image.digest: image.layout.rows * row_bytes for image in request.images}
        store, missing = await self._lease(flight, prompt, sizes)
        flight.has_data_in_store = len(missing) < len(sizes)
        indices = {image.digest: index for index, image in enumerate(request.images)}
        try:
            for digest in missing:
                encoder, index = await self._encoder_for(digest, flight), indices[digest]
                data = prompt.images[index].data
                work = Embed(
                    flight.id, flight.arrival, store.who, index, digest, data, prompt.resolution
                )
                await flight.give(encoder, work, "the embeddings of its images")
            for _ in missing:
                await _expect(flight, Embedded, prompt)
                flight.has_data_in_store = True
        finally:
            for digest in missing:
                if digest in self._encoding and self._encoding[digest][1] == flight.id:
                    del self._encoding[digest]
        return store

    async def _encoder_for(self, digest: str, flight: Flight) -> Replica:
        """An image that is on its way already goes to the same encoder, which encodes it once."""
        if digest not in self._encoding or self._encoding[digest][0].link.closed:
            self._encoding[digest] = await self._router.pick("encoder", flight), flight.id
        return self._encoding[digest][0]

    async def _lease(
        self, flight: Flight, prompt: Prompt, embeddings: dict[str, int]
    ) -> tuple[Replica, list[str]]:
        store = await self._router.pick("transfer", flight)
        await flight.give(store, Lease(flight.id, flight.arrival, embeddings), "room in the store")
        return store, (await _expect(flight, Leased, prompt)).missing

    def _prefill_for(self, request: Request) -> Replica | None:
        """Nobody waits for prefill, since decode can do the same work."""
        fits = len(request.tokens) <= self._args.prefill_capacity
        return self._router.least_loaded("prefill") if fits else None

    def _max_len(self, prompt: Prompt, length: Length) -> int:
        """Refuses at once what could never be finished."""
        args, prompt_tokens = self._args, prompt.length
        limit = min(args.max_len, args.decode_capacity)
        cap = args.api.max_output_tokens or limit
        asked = length.min_tokens if length.max_tokens is None else length.max_tokens
        # An engine draws one token at the least.
        needed = prompt_tokens + max(1, min(asked, args.api.max_output_tokens or asked))
        if needed <= limit:
            if length.max_tokens is not None:
                return needed
            return min(limit, prompt_tokens + min(length.default_tokens or cap, cap))
        if needed > args.max_len:
            bound = f"This model's maximum context length is {args.max_len} tokens"
        else:
            bound = f"The server's KV cache holds {limit} tokens (engine.kv_cache_mb)"
        parts = "messages and tools," if prompt.has_tools else prompt.param
        answer_param = "min_tokens" if length.max_tokens is None else length.param
        raise ApiError(
            400,
            f"{bound}, and the request needs {needed}: {prompt_tokens} in the {parts} and "
            f"{needed - prompt_tokens} for the answer",
            code="context_length_exceeded",
            param=prompt.param if prompt_tokens >= limit else answer_param,
        )


async def _expect(flight: Flight, kind: type[T], prompt: Prompt) -> T:
    reply = await _next(flight, prompt)
    assert isinstance(reply, kind), reply
    return reply


async def _next(flight: Flight, prompt: Prompt) -> Reply | Token:
    """Files the prompt's scores as they pass. Raises ApiError where the request is at fault."""
    while True:
        match reply := await flight.next():
            case Scored(start=start, scores=scores):
                prompt.scores[start - 1 :] = scores
            case ImageRefused(index=index, reason=reason):
                param = prompt.images[index].param
                raise ApiError(400, f"{param}: {reason}", code="invalid_image", param=param)
            case GrammarFailed(reason=reason):
                message = f"The output's grammar could not be followed: {reason}"
                raise ApiError(400, message, code="invalid_grammar", param=prompt.grammar_param)
            case _:
                return reply
