"""The routes that change the tree."""

import asyncio
from collections.abc import Callable

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from supervisor.admin.json_io import Refusal, json, read
from supervisor.tree.reconfigure import Changes, Outcome
from supervisor.tree.registry import Registry

# Most changes finish within this time, which is shorter than any client's time-out.
_PATIENCE_S = 5.0


# A misspelt "force" is refused, so that it is not silently read as false.
class _Options(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    force: bool = False
    wait: bool = False


class _Scale(_Options):
    stage: str
    replicas: int


def control_routes(registry: Registry, changes: Changes) -> list[web.RouteDef]:
    def on_replica(change: Callable[[str, bool], Outcome]) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            options, name = await read(request, _Options), request.match_info["name"]
            if (replica := registry.replica_of.get(name, name)) not in registry.replicas:
                raise not_found(registry, name)
            return await _answer(change(replica, options.force), options, {"replica": replica})

        return handler

    async def scale(request: web.Request) -> web.Response:
        body = await read(request, _Scale)
        outcome = changes.scale(body.stage, body.replicas, body.force)
        return await _answer(outcome, body, {"stage": body.stage, "replicas": body.replicas})

    return [
        web.post("/admin/actors/{name}/restart", on_replica(changes.restart)),
        web.post("/admin/actors/{name}/stop", on_replica(changes.stop)),
        web.post("/admin/actors/{name}/start", on_replica(lambda name, _: changes.start(name))),
        web.post("/admin/scale", scale),
    ]


def not_found(registry: Registry, name: str) -> Refusal:
    known = ", ".join(registry.specs)
    return Refusal(404, "actor_not_found", f"no actor is named {name!r}; there are {known}")


async def _answer(outcome: Outcome, options: _Options, body: dict[str, object]) -> web.Response:
    await asyncio.wait([outcome], timeout=None if options.wait else _PATIENCE_S)
    if not outcome.done():
        return json(body | {"done": False}, 202)
    if (failure := outcome.result()) is not None:
        raise Refusal(503, "change_failed", failure)
    return json(body | {"done": True})
