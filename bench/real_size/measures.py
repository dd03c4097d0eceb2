"""Loads a server over the stand-in card through HTTP, and reads its leaders' records of steps."""

import asyncio
import itertools
import json
import os
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp

from bench.real_size import shared
from bench.real_size.models import Model
from bench.real_size.shared import StepRecord
from supervisor.drill.server import Server

_MAX_LEN = 36000
_POLL_S = 0.25
_TIMEOUT_S = 600
# Steps that are left out after a change of load.
_SETTLING = 4
_prompt_numbers = itertools.count(1)


class Decoding(NamedTuple):
    host_s: float
    launches: float
    step_s: float
    busy: float
    launches_per_layer: int


@dataclass
class Tree:
    server: Server
    folder: Path

    def dilate(self, factor: float) -> None:
        shared.dilation(self.folder)[0] = factor

    def steps(self, role: str, since: float) -> list[StepRecord]:
        return [each for each in shared.read_steps(self.folder, role) if each.at > since]

    async def steady_steps(self, sequences: int, count: int) -> list[StepRecord]:
        since = time.monotonic()
        while True:
            steps = self.steps("decode", since)[-count - _SETTLING :]
            is_steady = all((s.decoding, s.prompt_tokens) == (sequences, 0) for s in steps)
            if is_steady and len(steps) == count + _SETTLING:
                return steps[_SETTLING:]
            await asyncio.sleep(_POLL_S)


@contextmanager
def serving(model: Model, *settings: str, with_prefill: bool = False) -> Iterator[Tree]:
    with TemporaryDirectory(prefix="vigil-real-size-") as name:
        folder = Path(name)
        paths = [str(Path(__file__).parent / "site"), str(Path(__file__).parents[2])]
        env = {"PYTHONPATH": os.pathsep.join(paths), shared.FOLDER_VARIABLE: name}
        with Server(
            f"model.name={model.write(folder / 'model')}",
            "model.device=npu",
            f"model.max_len={_MAX_LEN}",
            f"prefill.replicas={int(with_prefill)}",
            f"prefill.tensor_parallel={model.tensor_parallel}",
            f"decode.tensor_parallel={model.tensor_parallel}",
            "api.max_memory_mb=2048",
            # A step takes many times its true duration, and the ranks share the cores.
            "supervisor.stall_timeout_s=120",
            "supervisor.heartbeat_timeout_s=60",
            "supervisor.drain_s=0",
            # The checks' interval is real time, so they would come many times too often.
            "supervisor.integrity_interval_s=0",
            *settings,
            module="bench.real_size.server",
            env=env | {"OMP_NUM_THREADS": "1"},
            ready_timeout_s=_TIMEOUT_S,
        ) as server:
            try:
                yield Tree(server, folder)
            except Exception as error:
                raise server.error(repr(error)) from error


async def decoding(tree: Tree, sequences: int, tokens: int, count: int) -> Decoding:
    async with _streams(tree, sequences, tokens):
        steps = await tree.steady_steps(sequences, count)
    first, last, gaps = steps[0], steps[-1], len(steps) - 1
    return Decoding(
        statistics.median(b.host_s - a.host_s for a, b in pairwise(steps)),
        (last.launches - first.launches) / gaps,
        (last.card_at - first.card_at) / gaps,
        (last.card_busy_s - first.card_busy_s) / (last.card_at - first.card_at),
        last.launches_per_layer,
    )


async def hand_overs(
    tree: Tree, sequences: int, tokens: int, dilation: float, rounds: int
) -> list[float]:
    """The decode steps from prefill's last token to the client's first, in each round."""
    delays = []
    async with _streams(tree, sequences, tokens) as session:
        await tree.steady_steps(sequences, 1)
        tree.dilate(dilation)
        for _ in range(1 + rounds):
            sent = time.monotonic()
            first_token = await _complete(session, _body(tokens, max_tokens=1))
            [last_token] = [each.at for each in tree.steps("prefill", sent) if each.drew]
            await tree.steady_steps(sequences, 1)
            ends = [each.at for each in tree.steps("decode", sent)]
            delays.append(_steps_at(ends, first_token) - _steps_at(ends, last_token))
    return delays[1:]  # the first round touches the shared memory for the first time


def _steps_at(ends: list[float], moment: float) -> float:
    """How many steps have ended, and the share that has passed of the one that is running."""
    return sum(min(max((moment - a) / (b - a), 0), 1) for a, b in pairwise(ends))


@asynccontextmanager
async def _streams(tree: Tree, count: int, tokens: int) -> AsyncIterator[aiohttp.ClientSession]:
    """Streams that decode during the block. They share a prompt, whose one prefill is free."""
    connector, body = aiohttp.TCPConnector(limit=0), _body(tokens + 1, _MAX_LEN - tokens - 1)
    async with (
        asyncio.timeout(_TIMEOUT_S),
        aiohttp.ClientSession(tree.server.url, connector=connector) as session,
        asyncio.TaskGroup() as group,
    ):
        tree.dilate(0)
        await _complete(session, body | {"max_tokens": 1})
        tree.dilate(1)
        encoded = json.dumps(body).encode()
        streams = [group.create_task(_complete(session, encoded)) for _ in range(count)]
        yield session
        for stream in streams:
            stream.cancel()


def _body(tokens: int, max_tokens: int) -> dict[str, object]:
    """A request whose prompt shares no block with an earlier one."""
    prompt = [next(_prompt_numbers), *(i % 256 for i in range(1, tokens))]
    sampling = {"temperature": 0.7, "repetition_penalty": 1.05}
    return {"prompt": prompt, "max_tokens": max_tokens, "stream": True} | sampling


async def _complete(session: aiohttp.ClientSession, body: dict[str, object] | bytes) -> float:
    """Returns the time at which the first token came."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers, first_at = {"Content-Type": "application/json"}, 0.0
    async with session.post("/v1/completions", data=data, headers=headers) as response:
        async for received in response.content.iter_any():
            if response.status != 200 or b'"error"' in received:
                raise RuntimeError(f"a request failed: {received.decode()}")
            if not first_at and b'"choices"' in received:
                first_at = time.monotonic()
    return first_at
