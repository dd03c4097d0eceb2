"""The API's pipeline, router and auditor on a stepped clock. The test plays the other actors."""

import asyncio
from types import SimpleNamespace

from actors.api.generation.pipeline import Pipeline
from actors.api.health.audit import Auditor
from actors.api.health.corruption import Corruption
from actors.api.health.quarantine import Quarantine
from actors.api.inputs.query import Prompt, Query
from actors.api.inputs.request import Length
from actors.api.lifecycle.attempt import Replica
from actors.api.lifecycle.request_state import RequestState
from actors.api.routing.router import Router
from actors.messages import Reserved, Token, Tokens
from conf.schema import ApiConf, RouterConf, SupervisorConf
from npu.batch import Sampling
from supervisor.ipc.messages import Down, Identity
from tests.stepped_clock import SteppedClock

PROMPT = [1, 2, 3]


class MemoryLink:
    """Keeps what the API sends to one actor."""

    def __init__(self):
        self.sent, self.closed = [], False

    def post(self, message):
        self.sent.append(message)

    async def send(self, message):
        self.post(message)

    def take(self):
        sent, self.sent = self.sent, []
        return sent


class Output:
    """The part of ChoiceOutput that the pipeline uses."""

    def __init__(self, query):
        self.query, self.tokens, self.finish_reason = query, [], None

    def append(self, token):
        self.tokens.append(token.token)
        self.finish_reason = token.finish

    def enforce_thinking_budget(self, max_tokens):
        return False


class InMemoryApi:
    def __init__(self, *, on_failure="fail", on_hang="restart"):
        args = SimpleNamespace(
            api=ApiConf(),
            router=RouterConf(on_failure=on_failure),
            supervisor=SupervisorConf(on_hang=on_hang, stall_timeout_s=3),
            model=SimpleNamespace(block_size=16),
            replicas={},
            uses_store=False,
            keeps_kv=True,
            max_len=64,
            prefill_capacity=64,
            decode_capacity=64,
        )
        self.clock, self.told_supervisor, self.requests = SteppedClock(), [], []
        self.router = Router(args, self.clock)
        context = SimpleNamespace(
            clock=self.clock, who=Identity("api-0", 0), tell_supervisor=self.told_supervisor.append
        )
        context.corruptions = {}
        self.corruption = Corruption(context)
        self.auditor = Auditor(context, args)
        self._pipeline = Pipeline(args, self.router, Quarantine(), self.corruption.epochs)

    async def up(self, role, incarnation=0, index=0):
        replica = Replica(Identity(f"{role}-{index}", incarnation), role, MemoryLink())
        self.router.add(replica)
        await self.clock.advance(0)
        return replica

    async def down(self, replica, reason="crashed", **fields):
        replica.link.closed = True
        notice = Down(replica.who, replica.role, reason, "killed by SIGKILL", **fields)
        self.router.remove(notice).fail_attempts(notice)
        self.corruption.died(notice, self.requests)
        await self.clock.advance(0)

    async def submit(self, max_tokens=8):
        """Returns the request's task and its output."""
        state = RequestState(f"r{len(self.requests)}", len(self.requests), 0.0, set())
        self.requests.append(state)
        prompt, length = Prompt([PROMPT], "prompt"), Length(max_tokens=max_tokens)
        output = Output(Query(prompt, Sampling(), length, (), b"content"))
        task = asyncio.create_task(self._pipeline.run(state, output))
        await self.clock.advance(0)
        return task, output

    async def reply(self, replica, message):
        replica.receive(message)
        await self.clock.advance(0)

    async def reserve(self, decode, cached_tokens=0):
        """Grants the one Reserve that decode was sent, and returns its request."""
        (reserve,) = decode.link.take()
        await self.reply(decode, Reserved(reserve.request.id, cached_tokens))
        return reserve.request

    async def token(self, decode, id, token, finish=None):
        await self.reply(decode, Tokens([Token(id, token, 0.0, finish)]))
