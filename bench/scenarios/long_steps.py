"""A Llama in bfloat16 with AVX2 and an API key, while its steps take longer than 10 s.

In the report, the busy engine missed a health reply and the server was shut down. Vigil cuts
prompts into short steps, but a step holds every answer that is being written. So a crowd of
answers to one long prompt decodes together, and the `slow` fault then throttles the engine. The
crowd grows until the engine's own counters show a step that is long enough.
"""

import argparse
import asyncio
import math
import re
import secrets
import tempfile
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import torch

from bench.checkpoints import builders
from bench.scenarios import checks
from bench.scenarios.probe import Probe
from bench.scenarios.tokens import chat_of_length
from npu.config.spec import BLOCK_SIZE
from npu.runner.progress import SLICE_ROWS
from supervisor.drill.client import LoadError, Outcome, open_session, stream_chat
from supervisor.drill.prompts import Chat
from supervisor.drill.server import Server
from supervisor.runtime.fault_injection import SLOWDOWN

_CONF = "conf/llama-3.2-1b-cpu.toml"  # bfloat16, and decode prefills for itself
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENGINE = "decode-0"
_STEP_S = 10.0
# In the short form too, a step outlasts both time-outs.
_SHORT_STEP_S = 2.0
_SHORT_TIMEOUTS = ("supervisor.heartbeat_timeout_s=1", "supervisor.stall_timeout_s=1.5")
# All but its last token come from the prefix cache, so a crowd gathers in a few steps.
_PROMPT_TOKENS = 128 * BLOCK_SIZE + 1
_CHOICES = 16
_MOST_REQUESTS = 64
_MOST_GROWTH = 8
_MARGIN = 1.7  # a step's time grows more slowly than its crowd


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help=f"a Llama; default: {_MODEL}, or a random one if short")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to the server")


def run(flags: argparse.Namespace) -> list[str]:
    key = secrets.token_hex(16)
    with tempfile.TemporaryDirectory(prefix="s5-") as folder:
        model = flags.model or (_random_model(Path(folder)) if flags.short else _MODEL)
        with Server(
            f"model.name={model}",
            "model.kernels=avx2",
            "model.max_len=4096",
            f"engine.max_sequences={_MOST_REQUESTS * _CHOICES}",
            "admin.faults=true",
            *(_SHORT_TIMEOUTS if flags.short else ()),
            *flags.set,
            conf=_CONF,
            env={"VIGIL_API_KEY": key},
        ) as server:
            return asyncio.run(_endure(server, key, _SHORT_STEP_S if flags.short else _STEP_S))


@dataclass
class _Crowds:
    server: Server
    session: aiohttp.ClientSession
    chat: Chat
    outcomes: list[Outcome] = field(default_factory=list)

    async def steps_s(self, requests: int, *, throttled: bool) -> list[float]:
        """Sends a crowd, and times the steps that it takes."""
        # A step admits SLICE_ROWS newcomers or more, and the first must last until all are in.
        tokens = math.ceil(requests * _CHOICES / SLICE_ROWS) + 3
        body = {"messages": self.chat, "n": _CHOICES, "max_tokens": tokens, "ignore_eos": True}
        outcomes = [Outcome() for _ in range(requests)]
        self.outcomes += outcomes
        last = await self._work()
        crowd = asyncio.gather(
            *(stream_chat(self.session, self.server.url, body, outcome=each) for each in outcomes)
        )
        steps_s: list[float] = []
        ended = asyncio.create_task(self._await_report(crowd))
        while not ended.done():
            await asyncio.wait([ended], timeout=0.05)
            if throttled and all(outcome.status for outcome in outcomes):
                throttled, fault = False, f"/admin/actors/{_ENGINE}/fault"
                await asyncio.to_thread(self.server.admin, fault, {"kind": "slow"})
            now = await self._work()
            # Of several steps between two looks, the longest took at least their mean.
            if (steps := now[0] - last[0]) > 0:
                steps_s += [(now[1] - last[1]) / steps] * steps
                last = now
        await ended
        return steps_s

    async def _await_report(self, crowd: Awaitable[list[Outcome]]) -> None:
        """Returns when the engine's counters have all of the crowd's steps."""
        if not checks.failures(await crowd):
            await checks.counted(self.server, "decode", "started", len(self.outcomes) * _CHOICES)
            if held := await checks.leaks(self.server):
                raise LoadError(*held)

    async def _work(self) -> tuple[int, float]:
        """The engine's steps so far, and the seconds that it has spent in them."""
        counters = (await asyncio.to_thread(self.server.actors))[_ENGINE]["counters"]
        return counters.get("steps", 0), counters.get("busy_us", 0) / 1e6


def _random_model(folder: Path) -> Path:
    return builders.llama3(folder, dtype=torch.bfloat16, num_hidden_layers=32)


async def _endure(server: Server, key: str, step_s: float) -> list[str]:
    keyless = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    async with (
        open_session(key) as session,
        Probe(f"{server.url}/health", 200) as health,
        Probe(f"{server.url}/v1/chat/completions", 401, keyless) as stranger,
    ):
        chat = await chat_of_length(
            session, server.url, lambda text: [{"role": "user", "content": text}], _PROMPT_TOKENS
        )
        crowds = _Crowds(server, session, chat)
        await crowds.steps_s(1, throttled=False)  # This one computes the prompt.
        requests = 2
        steps_s = await crowds.steps_s(requests, throttled=False)
        longest_s = SLOWDOWN * max(steps_s, default=0)
        while True:
            growth = _MARGIN * step_s / max(longest_s, _MARGIN * step_s / _MOST_GROWTH)
            requests = min(math.ceil(requests * growth), _MOST_REQUESTS)
            steps_s = await crowds.steps_s(requests, throttled=True)
            longest_s = max(steps_s, default=0)
            problems = checks.failures(crowds.outcomes)
            if problems or longest_s > step_s or requests == _MOST_REQUESTS:
                break

    actors = server.actors()
    engine = actors[_ENGINE]
    if runs_on := re.search(rf"{_ENGINE} +(.+); KV for", server.log()):
        print(f"The engine: {runs_on[1]}.")
    print(
        f"{requests * _CHOICES} answers at once to a prompt of {_PROMPT_TOKENS:,} tokens, on an "
        f"engine that is throttled to 1/{SLOWDOWN} of its speed.\n"
        f"Steps over {step_s:g} s: {sum(each > step_s for each in steps_s)}. "
        f"The longest took {longest_s:.1f} s.\n"
        f"The engine's longest gaps: {engine['longest_heartbeat_gap_s']} s between heartbeats, "
        f"and {engine['longest_progress_gap_s']} s in progress.\n"
        f"/health: {health.summary()}.\nWithout the key: {stranger.summary()}.\n"
        f"Requests that succeeded: {sum(each.error is None for each in crowds.outcomes)} of "
        f"{len(crowds.outcomes)}. Restarts: {sum(actor['restarts'] for actor in actors.values())}."
    )
    if longest_s <= step_s:
        problems.append(f"no step took longer than {step_s:g} s; try a larger --model")
    problems += health.problems() + stranger.problems()
    return problems + await checks.leaks(server) + checks.restarts(server)
