"""The admin port's routes."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from supervisor.admin.auth import AdminAuth
from supervisor.admin.controls import control_routes, not_found
from supervisor.admin.entries import describe, describe_auxiliaries, describe_reload
from supervisor.admin.json_io import Refusal, errors, json, read
from supervisor.admin.trees import Trees
from supervisor.ipc.messages import Inject
from supervisor.telemetry.http_log import without_the_clients_bytes
from supervisor.telemetry.metrics import Series, SupervisionCollector
from supervisor.tree.incarnation import Incarnation, Unavailable

log = logging.getLogger(__name__)
log.addFilter(without_the_clients_bytes)

_ANSWER_S = 2.0


@dataclass(frozen=True)
class Question:
    """A route that the actors of a role answer, through their `answer(topic)`.

    The answers of several actors are added up, field by field.
    """

    method: str
    path: str
    role: str
    topic: str


class _FaultBody(msgspec.Struct):
    kind: str
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None


def make_app(
    trees: Trees,
    questions: Sequence[Question] = (),
    *,
    guard: AdminAuth | None = None,
    faults: bool = False,
    series: Series | None = None,
) -> web.Application:
    def named(request: web.Request) -> str:
        if (name := request.match_info["name"]) not in trees.current.registry.specs:
            raise not_found(trees.current.registry, name)
        return name

    def serving(*names: str) -> list[Incarnation]:
        supervisor = trees.current
        if incarnations := [
            incarnation
            for name in names
            for incarnation in supervisor.registry.incarnations_of(name)
            if incarnation.serving
        ]:
            return incarnations
        raise Unavailable(", ".join(f"{name} is {supervisor.state(name)}" for name in names))

    async def all_actors(request: web.Request) -> web.Response:
        supervisor, registry = trees.current, trees.current.registry
        actors = list(describe(supervisor).values())
        listeners = (spec.listener for spec in registry.specs.values() if spec.listener)
        port = next((listener.getsockname()[1] for listener in listeners), None)
        auxiliaries = describe_auxiliaries(supervisor)
        listed = {"actors": actors, "auxiliaries": auxiliaries, "api_port": port}
        return json(listed | describe_reload(trees))

    async def one_actor(request: web.Request) -> web.Response:
        return json(describe(trees.current)[named(request)])

    async def events(request: web.Request) -> web.Response:
        return json({"events": list(trees.current.events.latest)})

    async def metrics(request: web.Request) -> web.Response:
        body = generate_latest(SupervisionCollector(trees.current.census, series or Series()))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def fault(request: web.Request) -> web.Response:
        if not faults:
            raise Refusal(403, "faults_disabled", "fault injection needs admin.faults = true")
        kind = (body := await read(request, _FaultBody)).kind
        incarnation = serving(name := named(request))[0]
        if kind not in incarnation.faults:
            raise Refusal(
                400, None, f"{name} can imitate {', '.join(incarnation.faults)}; not {kind!r}"
            )
        incarnation.tell(Inject(kind, body.seed))
        trees.current.events.record("fault_injected", name, kind)
        return json({"actor": name, "kind": kind})

    def relay(question: Question) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            specs = trees.current.registry.specs.values()
            incarnations = serving(*(spec.name for spec in specs if spec.role == question.role))
            others = (each for tree in trees.others for each in tree.registry.serving())
            incarnations += [each for each in others if each.spec.role == question.role]
            asked = (incarnation.ask(question.topic, _ANSWER_S) for incarnation in incarnations)
            return json(reduce(_add, map(msgspec.json.decode, await asyncio.gather(*asked))))

        return handler

    middlewares = errors, (guard or AdminAuth()).check
    app = web.Application(middlewares=middlewares, handler_args={"logger": log})
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/admin/actors", all_actors)
    app.router.add_get("/admin/actors/{name}", one_actor)
    app.router.add_post("/admin/actors/{name}/fault", fault)
    app.router.add_get("/admin/events", events)
    app.add_routes(control_routes(trees))
    for question in questions:
        app.router.add_route(question.method, question.path, relay(question))
    return app


def _add(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    return {key: value + other[key] for key, value in one.items()}
