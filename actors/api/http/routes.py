"""The API port's routes."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from actors.api.anthropic.request import parse_count_tokens
from actors.api.dialect import Dialect, Json
from actors.api.errors import ApiError
from actors.api.generation.choices import Choices
from actors.api.generation.pipeline import Pipeline
from actors.api.generation.preprocess import Parser, Plan, Preprocessor
from actors.api.health.supervisor_watch import SupervisorWatch
from actors.api.http.app import error_of, json_response, request_id
from actors.api.http.auth import tenant_of
from actors.api.http.delivery import Delivery, send_json
from actors.api.http.dialects import DIALECTS
from actors.api.http.recording import ENTRY
from actors.api.http.unserved import unserved_routes
from actors.api.http.upload import Upload
from actors.api.inputs.request import TokenizeRequest
from actors.api.lifecycle.admission import Admission
from actors.api.lifecycle.attempt import Attempt, new_attempt
from actors.api.lifecycle.request_state import RequestState
from actors.api.memory.allocator import GarbageCollection
from actors.api.memory.budget import MemoryAccount, MemoryBudget
from actors.api.memory.footprint import request_bytes
from actors.api.openai.errors import error_body
from actors.api.openai.request.tokenize import parse_detokenize, parse_tokenize
from actors.api.responses.request import parse_input_tokens
from actors.api.routing.router import Router
from actors.api.telemetry.metrics import CONTENT_TYPE, Metrics
from actors.api.telemetry.request_stats import RequestStats
from actors.args import ApiArgs
from supervisor import __version__
from supervisor.runtime.context import Context

# Makes the answer from a prompt's tokens, and their spellings if those were asked for.
_TokensAnswer = Callable[[list[int], list[str] | None], Json]


class Routes:
    def __init__(
        self,
        context: Context,
        args: ApiArgs,
        preprocessor: Preprocessor,
        admission: Admission,
        router: Router,
        pipeline: Pipeline,
        request_stats: RequestStats,
        metrics: Metrics,
        supervisor_watch: SupervisorWatch,
        budget: MemoryBudget,
    ) -> None:
        self._context = context
        self._args = args
        self._preprocessor = preprocessor
        self._model = preprocessor.model
        self._admission = admission
        self._router = router
        self._pipeline = pipeline
        self._request_stats = request_stats
        self._metrics = metrics
        self._supervisor_watch = supervisor_watch
        self._budget = budget
        self._garbage = GarbageCollection(budget.limit // 8)
        self._created = int(time.time())

    def table(self) -> list[web.RouteDef]:
        def count(parse: Parser[TokenizeRequest], write: _TokensAnswer) -> Handler:
            return partial(self._tokenize, parse, write)

        return [
            *(web.post(path, partial(self._generate, each)) for path, each in DIALECTS.items()),
            web.post("/v1/messages/count_tokens", count(parse_count_tokens, _count)),
            web.post("/v1/responses/input_tokens", count(parse_input_tokens, _input_tokens)),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{id:.+}", self._model_card),  # a hub id has a slash
            web.post("/tokenize", count(parse_tokenize, self._tokens)),
            web.post("/detokenize", self._detokenize),
            web.get("/tokenizer_info", self._tokenizer_info),
            web.get("/health", self._health),
            web.get("/ready", self._ready),
            web.get("/metrics", self._scrape),
            web.get("/version", self._version),
            *unserved_routes(),
        ]

    def not_ready(self) -> ApiError | None:
        """The error that /ready answers with, if any."""
        if self._admission.draining:
            return ApiError(503, "The server is shutting down", code="shutting_down")
        if (error := self._supervisor_watch.unready()) is not None:
            return error
        if not self._router.can_serve():
            stages = f"These stages are not ready: {', '.join(self._router.degraded())}"
            message = "; ".join([stages, *self._router.why_down.values()])
            return ApiError(503, message, code="stage_unavailable")
        return None

    async def _generate(self, dialect: Dialect, request: web.Request) -> web.StreamResponse:
        entry = request[ENTRY]
        with self._admit(request) as first:
            entry.requests = [first]
            async with new_attempt(first) as attempt:
                plan = await self._plan(request, first, dialect)
                if self._context.faults.take("drop"):
                    await attempt.next()  # nothing will come
            response, options = plan.response, plan.response.options
            entry.response_id = response.id
            entry.requests = self._admission.widen(first, len(plan.queries))
            for state in entry.requests:
                state.memory = first.memory
            entry.choices = choices = Choices(
                entry.requests,
                plan.queries,
                options,
                self._model.tokenizer.vocabulary,
                self._request_stats.token,
                continues_prompt=plan.continues_prompt,
            )
            delivery = Delivery(request, choices, response, self._context.clock)
            deliver = delivery.stream if options.stream else delivery.whole
            return await deliver(choices.generate(self._pipeline))

    async def _plan(self, request: web.Request, state: RequestState, dialect: Dialect) -> Plan:
        """Plans the request. The body is freed on return, and only what is kept stays charged."""
        size = len(body := await self._body(request, state))
        plan = await self._preprocessor.plan(state, body, dialect)
        del body
        kept = request_bytes(plan.queries, size, decoded=state.memory.held - size)
        with state.waiting_here("memory in the API"):
            await state.memory.resize(kept, "the request's prompts and choices")
        return plan

    async def _body(self, request: web.Request, state: RequestState) -> bytes:
        with state.waiting_here("the client to send its body"), self._admission.uploading(state):
            return await Upload(request, state.memory, self._context.clock).read()

    async def _tokenize(
        self, parse: Parser[TokenizeRequest], write: _TokensAnswer, request: web.Request
    ) -> web.StreamResponse:
        with self._admit(request) as state:
            async with new_attempt(state) as attempt:
                answer = msgspec.json.encode(write(*await self._lay_out(request, attempt, parse)))
            return await send_json(request, answer, state.memory, self._context.clock)

    async def _lay_out(
        self, request: web.Request, attempt: Attempt, parse: Parser[TokenizeRequest]
    ) -> tuple[list[int], list[str] | None]:
        state, tokenize = attempt.request, self._preprocessor.tokenize
        prompt, spelled = await tokenize(state, await self._body(request, state), parse)
        tokens, _ = await self._pipeline.lay_out(attempt, prompt)
        pieces = self._model.tokenizer.vocabulary.pieces
        with state.waiting_here("its tokens to be spelled"):
            return tokens, await asyncio.to_thread(pieces, tokens) if spelled else None

    def _tokens(self, tokens: list[int], spellings: list[str] | None) -> Json:
        sizes = {"count": len(tokens), "max_model_len": self._args.max_len}
        return {**sizes, "tokens": tokens, "token_strs": spellings}

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        detokenize = partial(self._preprocessor.detokenize, parse=parse_detokenize)
        with self._admit(request) as state:
            async with new_attempt(state):
                answer = msgspec.json.encode(
                    {"prompt": await detokenize(state, await self._body(request, state))}
                )
            return await send_json(request, answer, state.memory, self._context.clock)

    async def _tokenizer_info(self, request: web.Request) -> web.Response:
        return json_response(self._model.tokenizer.info | {"max_model_len": self._args.max_len})

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(map(self._card, self._args.names))})

    async def _model_card(self, request: web.Request) -> web.Response:
        return json_response(self._card(self._model.name(request.match_info["id"])))

    async def _health(self, request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": __version__})

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.page(), headers={"Content-Type": CONTENT_TYPE})

    async def _ready(self, request: web.Request) -> web.Response:
        degraded = self._router.degraded()
        if (error := self.not_ready()) is None:
            return json_response({"ready": True, "degraded": degraded})
        body = {"ready": False, "degraded": degraded, **error_body(error)}
        return json_response(body, 503, self._router.retry_after_s())

    @contextmanager
    def _admit(self, request: web.Request) -> Iterator[RequestState]:
        """Puts a request under the queue's bounds and deadlines, and under the memory budget."""
        with (
            self._admission.admit(request_id(request), tenant_of(request)) as state,
            closing(MemoryAccount(self._budget, state.tenant)) as state.memory,
        ):
            answered = False
            try:
                yield state
                answered = error_of(request) is None
            finally:
                if not answered:
                    self._garbage.request_failed(state.memory.held)

    def _card(self, name: str) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "vigil",
            "max_model_len": self._args.max_len,
        }


def _count(tokens: list[int], spellings: list[str] | None) -> Json:
    return {"input_tokens": len(tokens)}


def _input_tokens(tokens: list[int], spellings: list[str] | None) -> Json:
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}
