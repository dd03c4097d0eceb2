"""The way of one request through the stages."""

import secrets
from dataclasses import dataclass
from typing import TypeVar

from actors.api.answer import Answer
from actors.api.chat_request import ChatRequest
from actors.api.errors import ApiError, Fault
from actors.api.flight import Flight, Replica
from actors.api.quarantine import Quarantine
from actors.api.router import Router
from actors.args import ApiArgs
from actors.messages import (
    Compute,
    Embed,
    Embedded,
    FirstToken,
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
    Request,
    Reserve,
    Reserved,
    Token,
)
from npu.batch import Sampling

T = TypeVar("T")

MAX_MOVES = 2
_RESUMABLE = ("actor_crashed", "actor_hung", "actor_unreachable", "request_lost", "transfer_failed")


@dataclass(frozen=True)
class _Prompt:
    tokens: list[int]
    images: tuple[Image, ...]
    sampling: Sampling
    max_len: int


class Pipeline:
    def __init__(self, args: ApiArgs, router: Router, quarantine: Quarantine) -> None:
        self._args = args
        self._router = router
        self._quarantine = quarantine
        # The encoder that is at work on each image, and the attempt that gave it the work.
        self._encoding: dict[str, tuple[Replica, str]] = {}

    async def run(
        self, flight: Flight, chat: ChatRequest, runs: list[list[int]], answer: Answer
    ) -> None:
        """Completes `answer`, or raises ApiError. Either way, or if cancelled, it holds nothing.

        `runs` are the prompt's tokens before, between and after its images.
        """
        prompt, moves = None, 0
        while answer.finish_reason is None:  # once more after each preemption
            flight.alone = self._quarantine.check(flight.content_hash)
            try:
                async with flight.attempt():
                    prompt = prompt or await self._lay_out(flight, chat, runs)
                    answer.prompt_tokens = len(prompt.tokens)
                    await self._generate(flight, chat, prompt, answer)
            except Fault as fault:
                self._quarantine.check(flight.content_hash)
                if fault.store_down and not flight.has_data_in_store:
                    continue  # it has lost nothing
                moves += 1
                if not (self._args.resume and fault.code in _RESUMABLE and moves <= MAX_MOVES):
                    raise
        self._quarantine.absolve(flight.content_hash)

    async def _lay_out(self, flight: Flight, chat: ChatRequest, runs: list[list[int]]) -> _Prompt:
        """Comes before any heavy work, so that a prompt that is too long is refused for free."""
        tokens, images = list(runs[0]), []
        if chat.images:
            encoder = await self._router.pick("encoder", flight)
            measure = Measure(flight.id, flight.arrival, [image.data for image in chat.images])
            await flight.give(encoder, measure, "the layout of its images")
            measured = await _expect(flight, Measured, chat)
            for (digest, layout), run in zip(measured.images, runs[1:], strict=True):
                images.append(Image(digest, len(tokens), layout))
                tokens += [*layout.tokens, *run]
        # With a seed of its own, a request draws the same tokens wherever it goes on.
        seed = secrets.randbits(64) if chat.seed is None else chat.seed
        sampling = Sampling(chat.temperature, chat.top_p, seed)
        return _Prompt(tokens, tuple(images), sampling, self._max_len(len(tokens), chat.max_tokens))

    async def _generate(
        self, flight: Flight, chat: ChatRequest, prompt: _Prompt, answer: Answer
    ) -> None:
        """Returns when the answer is complete, or when decode has preempted the request."""
        request = Request(
            flight.id,
            flight.arrival,
            prompt.tokens + answer.tokens,
            prompt.images,
            prompt.sampling,
            prompt.max_len,
            () if chat.ignore_eos else self._args.model.eos_tokens,
            flight.alone,
        )
        store = await self._embed(flight, chat, request) if request.images else None

        decode = await self._router.pick("decode", flight)
        await flight.give(decode, Reserve(request), "free KV blocks")
        reserved = await _expect(flight, Reserved, chat)

        if store is None and self._prefill_for(request):
            store, _ = await self._lease(flight, chat, {})
        if store is not None and (prefill := self._prefill_for(request)):
            decode.link.post(Receive(flight.id, store.who))
            work = Prefill(request, store.who, reserved.cached_tokens)
            await flight.give(prefill, work, "its prefill")
            prefilled = await _expect(flight, Prefilled, chat)
            decode.link.post(FirstToken(flight.id, prefilled.first))
            flight.wait_on(decode, "the last of its KV")
        else:
            decode.link.post(Compute(flight.id, store.who if store else None))
            flight.wait_on(decode, "its prefill")

        while not isinstance(token := await flight.next(), Preempted):
            assert isinstance(token, Token)
            if store is not None:
                flight.release(store)
                store = None
            flight.waiting_for = "its next token"
            answer.append(token)
            if answer.finish_reason is not None:
                return

    async def _embed(self, flight: Flight, chat: ChatRequest, request: Request) -> Replica:
        """Gets the embeddings of all its images into the store, and returns that."""
        row_bytes = self._args.model.embedding_bytes_per_token
        sizes = {image.digest: image.layout.rows * row_bytes for image in request.images}
        store, missing = await self._lease(flight, chat, sizes)
        flight.has_data_in_store = len(missing) < len(sizes)
        indices = {image.digest: index for index, image in enumerate(request.images)}
        try:
            for digest in missing:
                encoder, index = await self._encoder_for(digest, flight), indices[digest]
                data = chat.images[index].data
                work = Embed(flight.id, flight.arrival, store.who, index, digest, data)
                await flight.give(encoder, work, "the embeddings of its images")
            for _ in missing:
                await _expect(flight, Embedded, chat)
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
        self, flight: Flight, chat: ChatRequest, embeddings: dict[str, int]
    ) -> tuple[Replica, list[str]]:
        store = await self._router.pick("transfer", flight)
        await flight.give(store, Lease(flight.id, flight.arrival, embeddings), "room in the store")
        return store, (await _expect(flight, Leased, chat)).missing

    def _prefill_for(self, request: Request) -> Replica | None:
        """Nobody waits for prefill, since decode can do the same work."""
        fits = len(request.tokens) <= self._args.prefill_capacity
        return self._router.least_loaded("prefill") if fits else None

    def _max_len(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """Refuses at once what could never be finished."""
        args = self._args
        limit = min(args.max_len, args.decode_capacity)
        cap = args.api.max_output_tokens or limit
        needed = prompt_tokens + min(max_tokens or 1, cap)
        if needed <= limit:
            return needed if max_tokens else min(limit, prompt_tokens + cap)
        if needed > args.max_len:
            bound = f"This model's maximum context length is {args.max_len} tokens"
        else:
            bound = f"The server's KV cache holds {limit} tokens (engine.kv_cache_mb)"
        raise ApiError(
            400,
            f"{bound}, and the request needs {needed}: {prompt_tokens} in the messages and "
            f"{needed - prompt_tokens} for the answer",
            code="context_length_exceeded",
            param="messages" if prompt_tokens >= limit else "max_tokens",
        )


async def _expect(flight: Flight, kind: type[T], chat: ChatRequest) -> T:
    reply = await flight.next()
    if isinstance(reply, ImageRefused):
        param = chat.images[reply.index].param
        raise ApiError(400, f"{param}: {reply.reason}", code="invalid_image", param=param)
    assert isinstance(reply, kind), reply
    return reply
