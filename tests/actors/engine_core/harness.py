"""A decode engine in this process."""

import asyncio
import os
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

from actors.args import EngineArgs
from actors.engine_core.actor import EngineCore
from actors.messages import (
    Audit,
    Compute,
    Request,
    Reserve,
    StatusReport,
    Token,
    Tokens,
)
from conf.schema import EngineConf, SpeculationConf
from npu.batch import Sampling
from supervisor.ipc.messages import Identity, Sharers
from supervisor.runtime.fault_injection import Faults
from supervisor.runtime.progress import ProgressPage
from supervisor.runtime.work_thread import Phase, WorkThread

API, DECODE = Identity("api-0", 0), Identity("decode-0", 0)
PROMPT = list(range(1000, 1040))
GREEDY = Sampling()
PLAIN = SpeculationConf("none")


class Engine:
    """Stands in for the runtime and for the API's link."""

    def __init__(
        self,
        spec,
        blocks=64,
        max_batch_tokens=64,
        interval_s=0,
        state_pages=0,
        speculation=PLAIN,
        decodes=True,
        **conf,
    ):
        self.spec, self.tasks, self.reports = spec, [], []
        self.heard, self._mail = defaultdict(list), asyncio.Event()
        with os.fdopen(os.memfd_create("page")) as file:
            slots = map(ProgressPage(file.fileno()).slot, (1, 2, 3))
        phase = Phase("any", 60)
        context = SimpleNamespace(
            who=DECODE,
            saved_state=b"",
            stand_by=partial(asyncio.sleep, 0),
            is_distrusted=False,
            sharers=Sharers(),
            faults=Faults(),
            timeouts=SimpleNamespace(stall_timeout_s=3),
            loading=phase,
            warming_up=phase,
            compiling=phase,
            worker=lambda name: WorkThread(name, next(slots), Faults(), 3),
            spawn=self._spawn,
            tell_supervisor=self.reports.append,
        )
        self.core = EngineCore(
            context,
            EngineArgs(
                spec,
                EngineConf(max_batch_tokens=max_batch_tokens, **conf),
                decodes,
                blocks,
                16,
                integrity_interval_s=interval_s,
                state_pages=state_pages,
                speculation=speculation,
            ),
        )

    def _spawn(self, coroutine):
        self.tasks.append(asyncio.create_task(coroutine))
        return self.tasks[-1]

    def post(self, message):
        for each in message.tokens if isinstance(message, Tokens) else [message]:
            self.heard[getattr(each, "id", None)].append(each)
        self._mail.set()

    async def writable(self):
        pass

    def send(self, message):
        self.core.receive(message, API, self)

    def submit(self, tokens=PROMPT, sampling=GREEDY, max_tokens=60, stop_tokens=(), **fields):
        arrival = len(self.tasks)
        id, max_len = str(arrival), len(tokens) + max_tokens
        self.send(
            Reserve(Request(id, arrival, tokens, (), sampling, max_len, stop_tokens, **fields))
        )
        self.send(Compute(id, None))
        return id

    def of(self, id, kind):
        return [each for each in self.heard[id] if isinstance(each, kind)]

    def status_report(self):
        self.send(Audit([]))
        return self.of(None, StatusReport)[-1]

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                self._mail.clear()
                await self._mail.wait()

    async def finish(self, id):
        await self.until(lambda: any(token.finish for token in self.of(id, Token)))
        return [token.token for token in self.of(id, Token)]

    async def generate(self, *args, **fields):
        return await self.finish(self.submit(*args, **fields))

    async def stop(self):
        for task in self.tasks:
            task.cancel()
        results = await asyncio.gather(*self.tasks, return_exceptions=True)
        assert not [result for result in results if isinstance(result, Exception)]
