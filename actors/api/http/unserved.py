"""Routes of OpenAI, Anthropic and vLLM that Vigil does not serve. Each says what to do instead."""

import logging
from functools import partial

from aiohttp import web

from actors.api.errors import ApiError
from actors.api.http.app import request_id
from supervisor.telemetry.logs import about

log = logging.getLogger(__name__)

# Each path stands for those below it too.
_REASONS = {
    "it runs generative models only": (
        *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/score", "/v1/score"),
        *("/rerank", "/v1/rerank", "/v2/rerank", "/v1/moderations"),
    ),
    "its models read text and images, and write text": (
        *("/v1/audio", "/v1/images", "/v1/videos", "/v1/realtime"),
    ),
    "it stores nothing, so send each request whole and wait for its answer": (
        *("/v1/responses/{id}", "/v1/conversations", "/v1/files", "/v1/uploads", "/v1/batches"),
        *("/v1/messages/batches", "/v1/vector_stores", "/v1/assistants", "/v1/threads"),
    ),
    "merge the adapter into the model": ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    "the admin port stops, starts and restarts workers": (
        *("/sleep", "/wake_up", "/is_sleeping", "/reset_prefix_cache"),
    ),
}


def unserved_routes() -> list[web.RouteDef]:
    return [
        web.route(method, path + below, partial(_refuse, path, reason))
        for reason, paths in _REASONS.items()
        for path in paths
        for below in ("", "/{below:.*}")
        for method in ("GET", "POST", "DELETE")
    ]


async def _refuse(path: str, reason: str, request: web.Request) -> web.Response:
    where = about(request=request_id(request), path=path)
    log.warning("a client called a route that is not served", extra=where)
    raise ApiError(404, f"Vigil does not serve {path}: {reason}", code="unsupported_route")
