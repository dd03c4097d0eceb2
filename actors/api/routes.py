"""The API port's routes."""

import asyncio
import logging
import re
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from actors.api.admission import Admission
from actors.api.answer import Answer
from actors.api.chat_request import MAX_BODY_BYTES, ChatRequest, parse_chat
from actors.api.chat_response import ChatResponse
from actors.api.delivery import Delivery
from actors.api.errors import ApiError
from actors.api.flight import Flight
from actors.api.pipeline import Pipeline
from actors.api.prompt import ChatTokenizer
from actors.api.quarantine import content_hash
from actors.api.router import Router
from actors.api.text_stream import TextStream
from actors.args import ApiArgs
from supervisor.context import Context

log = logging.getLogger(__name__)

_REQUEST_ID = "x-request-id"
# What is safe to echo in a header, and to show in a log.
_USABLE_ID = re.compile(r"[ -~]{1,256}")
_ID_KEY = web.RequestKey("request_id", str)
_RETRY_AFTER_S = "1"


class Routes:
    def __init__(
        self,
        context: Context,
        args: ApiArgs,
        tokenizer: ChatTokenizer,
        admission: Admission,
        router: Router,
        pipeline: Pipeline,
    ) -> None:
        self._context = context
        self._args = args
        self._tokenizer = tokenizer
        self._admission = admission
        self._router = router
        self._pipeline = pipeline
        self._created = int(time.time())
        # Two, so that one huge prompt delays no other. More would only fight over the GIL.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="prompt")

    def app(self) -> web.Application:
        app = web.Application(middlewares=[_errors], client_max_size=MAX_BODY_BYTES)
        app.on_response_prepare.append(_add_request_id)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        return app

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        with self._admission.admit(_request_id(request)) as flight:
            async with flight.attempt():
                chat, runs = await self._read(request, flight)
            answer = Answer(TextStream(self._tokenizer, chat.stop))
            response = ChatResponse(chat.model or self._args.names[0], chat, self._tokenizer)
            delivery = Delivery(request, flight, answer, response, self._context.clock)
            generation = self._pipeline.run(flight, chat, runs, answer)
            if chat.stream:
                return await delivery.stream(generation, with_usage=chat.include_usage)
            return await delivery.whole(generation)

    async def _read(
        self, request: web.Request, flight: Flight
    ) -> tuple[ChatRequest, list[list[int]]]:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        with flight.waiting_here("the client to send its body"):
            body = await request.read()
        with flight.waiting_here("its prompt to be tokenized"):
            loop = asyncio.get_running_loop()
            chat, runs, flight.content_hash = await loop.run_in_executor(
                self._threads, self._prepare, body
            )
        if self._context.faults.take("drop"):
            await flight.next()  # nothing will come
        return chat, runs

    def _prepare(self, body: bytes) -> tuple[ChatRequest, list[list[int]], bytes]:
        chat, names = parse_chat(body), self._args.names
        if chat.model and chat.model not in names:
            message = f"The model {chat.model!r} does not exist; this server has {', '.join(names)}"
            raise ApiError(404, message, code="model_not_found", param="model")
        runs = self._tokenizer.encode_chat(chat, self._args.max_len)
        return chat, runs, content_hash(chat, runs)

    async def _models(self, request: web.Request) -> web.Response:
        common = {"object": "model", "created": self._created, "owned_by": "vigil"}
        models = [
            {"id": name, **common, "max_model_len": self._args.max_len} for name in self._args.names
        ]
        return _json(200, {"object": "list", "data": models})

    async def _health(self, request: web.Request) -> web.Response:
        return _json(200, {"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        degraded = self._router.degraded()
        if self._admission.draining:
            error = ApiError(503, "The server is shutting down", code="shutting_down")
        elif not self._router.can_serve():
            message = f"These stages are not ready: {', '.join(degraded)}"
            error = ApiError(503, message, code="stage_unavailable")
        else:
            return _json(200, {"ready": True, "degraded": degraded})
        return _json(503, {"ready": False, "degraded": degraded, **error.body()})


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as caught:
        error = caught
    except web.HTTPRequestEntityTooLarge:
        error = ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes")
    except web.HTTPError as caught:
        error = ApiError(caught.status, f"{caught.reason}: {request.method} {request.raw_path!a}")
    except (web.RequestPayloadError, HttpProcessingError) as caught:
        error = ApiError(400, f"The body could not be read: {caught!a}")
    except ConnectionError:
        return web.Response(status=499)  # the client has left, and nobody will see this
    except Exception as caught:
        # A bug in one request's handling ends that request, and spares the others.
        log.exception("request %a failed", _request_id(request))
        if request.writer.output_size:
            raise
        error = ApiError(500, f"Internal error: {caught!a}", code="internal_error")
    return _json(error.status, error.body())


def _request_id(request: web.Request) -> str:
    if _ID_KEY not in request:
        theirs = request.headers.get(_REQUEST_ID, "")
        request[_ID_KEY] = theirs if _USABLE_ID.fullmatch(theirs) else secrets.token_hex(16)
    return request[_ID_KEY]


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    response.headers[_REQUEST_ID] = _request_id(request)


def _json(status: int, body: object) -> web.Response:
    headers = {"Retry-After": _RETRY_AFTER_S} if status in (429, 503) else None
    return web.Response(
        body=msgspec.json.encode(body),
        status=status,
        headers=headers,
        content_type="application/json",
    )
