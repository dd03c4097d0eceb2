"""The routes that change the tree."""

import asyncio
from collections.abc import Callable

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from supervisor.admin.json_io import Refusal, json, read
from supervisor.admin.trees import Trees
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


def control_routes(trees: Trees) -> list[web.RouteDef]:
    def on_replica(change: Callable[[Changes, str, bool], Outcome]) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            options, name = await read(request, _Options), request.match_info["name"]
            registry = trees.current.registry
            if (replica := registry.replica_of.get(name, name)) not in registry.replicas:
                raise not_found(registry, name)
            outcome = change(trees.changes(), replica, options.force)
            return _answer({"replica": replica}, await _is_done(outcome, options))

        return handler

    async def scale(request: web.Request) -> web.Response:
        body = await read(request, _Scale)
        outcome = trees.changes().scale(body.stage, body.replicas, body.force)
        done = await _is_done(outcome, body)
        return _answer({"stage": body.stage, "replicas": body.replicas}, done)

    async def reload(request: web.Request) -> web.Response:
        options = await read(request, _Options)
        begun = trees.reload(options.force)
        done = await _is_done(begun.outcome, options)
        if begun.refusal is not None:
            raise begun.refusal
        return _answer({"changed": begun.changed}, done)

    return [
        web.post("/admin/actors/{name}/restart", on_replica(Changes.restart)),
        web.post("/admin/actors/{name}/stop", on_replica(Changes.stop)),
        web.post("/admin/actors/{name}/start", on_replica(lambda c, name, _: c.start(name))),
        web.post("/admin/scale", scale),
        web.post("/admin/reload", reload),
    ]


def not_found(registry: Registry, name: str) -> Refusal:
    known = ", ".join(registry.specs)
    return Refusal(404, "actor_not_found", f"no actor is named {name!r}; there are {known}")


async def _is_done(outcome: Outcome, options: _Options) -> bool:
    """Waits for a change, and raises Refusal if it has failed."""
    await asyncio.wait([outcome], timeout=None if options.wait else _PATIENCE_S)
    if outcome.done() and (failure := outcome.result()) is not None:
        raise Refusal(503, "change_failed", failure)
    return outcome.done()


def _answer(body: dict[str, object], done: bool) -> web.Response:
    return json(body | {"done": done}, 200 if done else 202)
