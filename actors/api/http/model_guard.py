"""Answers for an API that cannot start, because the tokenizer or the config is another model's."""

import asyncio
import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from actors.api.errors import ApiError
from actors.api.http.app import make_app
from actors.api.http.server import Runner
from actors.args import ApiArgs
from npu.config.identity import require_descriptions, require_own_template
from npu.config.spec import ModelError, ModelSpec
from supervisor.admin.listeners import tls_context
from supervisor.runtime.context import Context

log = logging.getLogger(__name__)

_INTERVAL_S = 0.5


async def wait_for_pinned_files(context: Context, args: ApiArgs) -> None:
    """Answers 503 until the files are restored. If the API exited, clients would just wait."""
    if (cause := await _why_not(args.model)) is None:
        return
    log.error("cannot start: %s", cause)

    async def refuse(request: web.Request) -> web.Response:
        if request.path == "/health":
            return web.Response()
        raise ApiError(503, f"{context.who.name} cannot start: {cause}", code="stage_unavailable")

    tls = await asyncio.to_thread(tls_context, "api", args.api.tls_cert, args.api.tls_key)
    app = make_app(args.api, [web.route("*", "/{path:.*}", refuse)], _unrecorded)
    runner = Runner(app, context.tick)
    assert context.listener is not None
    await runner.listen(context.listener.dup(), tls)
    while (latest := await _why_not(args.model)) is not None:
        cause = latest
        await asyncio.sleep(_INTERVAL_S)
    await runner.cleanup()


async def _why_not(model: ModelSpec) -> str | None:
    try:
        await asyncio.to_thread(require_descriptions, model)
        await asyncio.to_thread(require_own_template, model)
    except ModelError as error:
        return str(error)
    return None


@web.middleware
async def _unrecorded(request: web.Request, handler: Handler) -> web.StreamResponse:
    return await handler(request)
