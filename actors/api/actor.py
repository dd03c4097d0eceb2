"""The API actor: serves HTTP, monitors the other actors, and passes on their replies."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from actors.api.generation.pipeline import Pipeline
from actors.api.generation.preprocess import Preprocessor
from actors.api.health.audit import Auditor
from actors.api.health.blame import Blame
from actors.api.health.corruption import Corruption
from actors.api.health.supervisor_watch import SupervisorWatch
from actors.api.http.app import make_app
from actors.api.http.model_guard import wait_for_pinned_files
from actors.api.http.recording import recording
from actors.api.http.relay import Relay
from actors.api.http.routes import Routes
from actors.api.http.server import Runner
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.tokenizer.chat import ChatTokenizer, TokenizerError
from actors.api.lifecycle.admission import Admission
from actors.api.lifecycle.attempt import Replica
from actors.api.lifecycle.request_state import RequestState
from actors.api.memory.allocator import map_large_blocks_separately
from actors.api.memory.budget import MB, MemoryBudget
from actors.api.routing.draining import Draining
from actors.api.routing.router import Router
from actors.api.telemetry.metrics import Metrics
from actors.api.telemetry.reports import Reports, request_names
from actors.api.telemetry.request_stats import RequestStats
from actors.args import ApiArgs
from actors.messages import StatusReport, ToApi
from npu.config.identity import require_descriptions, require_own_template
from npu.config.spec import ModelError
from supervisor.admin.listeners import CannotListen, tls_context
from supervisor.ipc.messages import (
    HAND_OVER,
    MOST_NAMES,
    Census,
    Down,
    HandOver,
    Leaving,
    Load,
    Notice,
    TakeOver,
    Up,
)
from supervisor.process.auxiliary import Auxiliaries
from supervisor.runtime.actor import Actor, CannotStart
from supervisor.runtime.context import Context

if TYPE_CHECKING:
    from actors.api.telemetry.tracing import Tracing

_ROUND_S = 0.25


def _tracing(endpoint: str, model: str) -> "Tracing":
    from actors.api.telemetry.tracing import Tracing  # its libraries are an extra

    return Tracing(endpoint, model)


class Api(Actor):
    args_type = ApiArgs
    faults = ("drop",)

    def __init__(self, context: Context, args: ApiArgs) -> None:
        super().__init__(context, args)
        self._args = args
        self._admission = Admission(args.api, context.clock, context.who.incarnation)
        self._budget = MemoryBudget(int(args.api.max_memory_mb * MB), context.clock)
        self._router = Router(args, context.clock)
        self._auditor = Auditor(context, args)
        self._blame = Blame(context)
        self._corruption = Corruption(context)
        self._admission.on_end = self._corruption.ended
        self._supervisor_watch = SupervisorWatch(context, args.supervisor)
        self._draining = Draining(context, self._router, self._admission)
        self._reports = Reports(context)
        self._request_stats = RequestStats(args.max_len, self._reports.failed)
        self._metrics = Metrics(args, self._admission, self._request_stats)
        self._tracing: Tracing | None = None
        self._may_accept = asyncio.Event()

    async def start(self) -> None:
        context, args, model = self.context, self._args, self._args.model
        if not args.takes_over:  # the port is another API's, which can answer
            await wait_for_pinned_files(context, args)
        map_large_blocks_separately()
        try:
            tokenizer = await asyncio.to_thread(
                ChatTokenizer,
                model.folder,
                model.image_placeholder,
                model.image_frame,
                args.chat_template,
                args.chat_template_kwargs,
            )
            rules = await asyncio.to_thread(ModelRules.of, model, args.api)
            # check again, now that the files have been read
            await asyncio.to_thread(require_descriptions, model)
            await asyncio.to_thread(require_own_template, model)
            tls = await asyncio.to_thread(tls_context, "api", args.api.tls_cert, args.api.tls_key)
        except (TokenizerError, ModelError, CannotListen) as error:
            raise CannotStart(str(error)) from None
        if args.otlp_endpoint is not None:
            self._tracing = await asyncio.to_thread(_tracing, args.otlp_endpoint, args.names[0])
            self._request_stats.trace = self._tracing.record
        pipeline = Pipeline(args, self._router, self._blame.quarantine, self._corruption.epochs)
        auxiliaries = Auxiliaries(context.who.name, context.clock, context.tell_supervisor)
        preprocessor = Preprocessor(args, tokenizer, rules, auxiliaries)
        self._routes = routes = Routes(
            context,
            args,
            preprocessor,
            self._admission,
            self._router,
            pipeline,
            self._request_stats,
            self._metrics,
            self._supervisor_watch,
            self._budget,
        )
        runner = Runner(
            make_app(args.api, routes.table(), recording(self._request_stats)), context.tick
        )
        listener = context.listener
        assert listener is not None
        self._relay = Relay(listener, tls=tls is not None)
        runner.app.middlewares.insert(0, self._relay.middleware)
        self._draining.watch(runner, lambda: self._relay.in_flight)
        await runner.setup()
        if args.takes_over:
            context.spawn(self._take_over(partial(runner.listen, listener, tls)))
        else:
            await runner.listen(listener, tls)
        context.spawn(self._watch_requests())

    def notice(self, notice: Notice) -> None:
        match notice:
            case Up():
                self._draining.connecting(self.context.spawn(self._connect(notice)))
            case Leaving(who):
                self.context.spawn(self._draining.release(who))
            case TakeOver(totals):
                self._metrics.earlier_totals = totals or self._metrics.earlier_totals
                self._may_accept.set()
            case Census():
                self._supervisor_watch.heard_census()
                self._router.expect(notice)
                self._metrics.census = notice
            case Down():
                if (replica := self._router.remove(notice)) is not None:
                    self._auditor.forget(replica)
                    self._blame.died(replica, notice)
                    if replica.attempts and notice.reason != "requested":
                        self._reports.died_with(notice.who, replica.attempts)
                    replica.fail_attempts(notice)
                self._corruption.died(notice, self._admission.requests.values())

    def load(self) -> Load:
        requests, error = self._admission.requests, self._routes.not_ready()
        names = request_names(requests.values())
        return Load(
            len(requests),
            self._admission.queued,
            self._request_stats.counters() | {"memory_bytes": self._budget.used},
            unready=error.message if error else "",
            names=names[:MOST_NAMES],
            request_count=len(names),
        )

    def answer(self, topic: str) -> object:
        if topic == HAND_OVER:
            self._relay.is_on = True
            self._draining.stop_accepting()
            return HandOver(len(self._admission.requests), self._metrics.totals())
        if topic == "requests":
            return {"requests": [self._entry(each) for each in self._admission.requests.values()]}
        if topic == "clear_quarantine":
            self._blame.quarantine.clear()
            self._blame.save()
        return {"quarantine": self._blame.quarantine.entries()}

    async def drain(self) -> None:
        conf = self._args.supervisor
        await self._admission.drain(conf.drain_delay_s, conf.drain_s)

    async def stop(self, why: str) -> None:
        await self._admission.shut(f"The request could not finish: {why}")
        if self._tracing is not None:
            await self._tracing.close()

    async def _take_over(self, listen: Callable[[], Awaitable[None]]) -> None:
        await self._may_accept.wait()
        await self._draining.connected()  # or the first /ready could miss a replica that is up
        await listen()

    async def _connect(self, up: Up) -> None:
        link = await self.context.connect(up, ToApi, lambda got: self._hear(replica, got))
        if link is not None:
            replica = Replica(up.who, up.role, link, up.host)
            self._router.add(replica)

    def _hear(self, replica: Replica, message: ToApi) -> None:
        if isinstance(message, StatusReport):
            self._auditor.heard(replica, message)
            self._supervisor_watch.heard_status(replica, message)
        else:
            replica.receive(message)

    async def _watch_requests(self) -> None:
        clock = self.context.clock
        while True:
            last = clock.now()
            await asyncio.sleep(_ROUND_S)
            self._admission.enforce_deadlines()
            self._reports.flush()
            self._supervisor_watch.round(self._router.replicas(), clock.now() - last)
            requests = self._admission.requests.values()
            self._blame.review(requests)
            self._auditor.round(self._router.replicas(), requests, clock.now() - last)

    def _entry(self, state: RequestState) -> dict[str, object]:
        return {
            "id": state.name,
            "stage": state.stage,
            "actor": (state.actor or self.context.who).name,
            "age_s": round(self.context.clock.now() - state.arrived_at, 3),
            "waiting_for": state.waiting_for,
            "generated_tokens": state.generated,
        }
