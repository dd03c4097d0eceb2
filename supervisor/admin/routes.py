"""The admin port's routes."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from supervisor.admin.entries import describe
from supervisor.control import Inject
from supervisor.life import Life, Unavailable
from supervisor.metrics import SupervisionCollector
from supervisor.tree import Supervisor

_ANSWER_S = 2.0


@dataclass(frozen=True)
class Question:
    """A route that an actor answers, through its `answer(topic)`."""

    method: str
    path: str
    actor: str
    topic: str


class _FaultBody(msgspec.Struct):
    kind: str


class _Refusal(Exception):
    def __init__(self, status: int, code: str | None, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def make_app(
    supervisor: Supervisor, questions: Sequence[Question] = (), *, faults: bool = False
) -> web.Application:
    def named(request: web.Request) -> str:
        name = request.match_info["name"]
        if name not in supervisor.roll.specs:
            known = ", ".join(supervisor.roll.specs)
            raise _Refusal(404, "actor_not_found", f"no actor is named {name!r}; there are {known}")
        return name

    def serving(name: str) -> Life:
        life = supervisor.lives.get(name)
        if life is None or not life.serving:
            raise Unavailable(f"{name} is {supervisor.state(name)}")
        return life

    async def all_actors(request: web.Request) -> web.Response:
        return _json({"actors": list(describe(supervisor).values())})

    async def one_actor(request: web.Request) -> web.Response:
        return _json(describe(supervisor)[named(request)])

    async def events(request: web.Request) -> web.Response:
        return _json({"events": list(supervisor.events.latest)})

    async def metrics(request: web.Request) -> web.Response:
        body = generate_latest(SupervisionCollector(supervisor.census))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def fault(request: web.Request) -> web.Response:
        if not faults:
            raise _Refusal(403, "faults_disabled", "fault injection needs admin.faults = true")
        name = named(request)
        try:
            kind = msgspec.json.decode(await request.read(), type=_FaultBody).kind
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise _Refusal(400, None, f'the body must be {{"kind": …}}: {error}') from None
        life = serving(name)
        if kind not in life.faults:
            raise _Refusal(400, None, f"{name} can imitate {', '.join(life.faults)}; not {kind!r}")
        life.tell(Inject(kind))
        supervisor.events.record("fault_injected", name, kind)
        return _json({"actor": name, "kind": kind})

    def relay(question: Question) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            answer = await serving(question.actor).ask(question.topic, _ANSWER_S)
            return _json(msgspec.Raw(answer))

        return handler

    app = web.Application(middlewares=[_errors])
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/admin/actors", all_actors)
    app.router.add_get("/admin/actors/{name}", one_actor)
    app.router.add_post("/admin/actors/{name}/fault", fault)
    app.router.add_get("/admin/events", events)
    for question in questions:
        app.router.add_route(question.method, question.path, relay(question))
    return app


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except _Refusal as error:
        return _error(error.status, error.code, str(error))
    except Unavailable as error:
        return _error(503, "actor_unavailable", str(error))
    except web.HTTPError as error:
        return _error(error.status, None, f"{error.reason}: {request.method} {request.raw_path!a}")


def _error(status: int, code: str | None, message: str) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return _json({"error": {"message": message, "type": kind, "code": code, "param": None}}, status)


def _json(body: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )
