"""Ways to make a working tree slow. None may cost a restart or a request."""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from supervisor.drill.client import LoadError
from supervisor.drill.strikes import ACTORS
from supervisor.drill.traffic import Traffic
from supervisor.faults import SLOW_S

_CONTEXT = 8192


@dataclass(frozen=True)
class Hardship:
    name: str
    endure: Callable[[Traffic], Awaitable[None]]
    settings: tuple[str, ...] = ()


async def _slow_device(traffic: Traffic) -> None:
    for actor in ACTORS:
        await traffic.inject(actor, "slow")
    await asyncio.gather(traffic.send(1000, 8), asyncio.sleep(SLOW_S))


async def _busy_loops(traffic: Traffic) -> None:
    # They end by themselves, should this process be killed.
    spin = "import time\nend = time.time() + 300\nwhile time.time() < end: pass"
    loops = [await asyncio.create_subprocess_exec(sys.executable, "-c", spin) for _ in range(8)]
    try:
        await asyncio.gather(traffic.send(1000, 8), asyncio.sleep(20))
    finally:
        for loop in loops:
            if loop.returncode is None:
                loop.kill()
            await loop.wait()


async def _full_context(traffic: Traffic) -> None:
    template = ((await traffic.send(10, 1)).outcome.prompt_tokens or 0) - 10
    outcome = (await traffic.send(_CONTEXT - template - 4, 4)).outcome
    if outcome.error is None and outcome.prompt_tokens != _CONTEXT - 4:
        raise LoadError(f"the prompt had {outcome.prompt_tokens} tokens, not {_CONTEXT - 4}")


async def _many_tiles(traffic: Traffic) -> None:
    outcome = (await traffic.send(8, 4, image=True)).outcome
    if outcome.error is None and (outcome.prompt_tokens or 0) < 17 * 64:
        raise LoadError(f"{outcome.prompt_tokens} tokens are too few for 17 tiles")


async def _crowd(traffic: Traffic) -> None:
    await asyncio.gather(*(traffic.send(8, 4) for _ in range(1000)))


async def _pause(traffic: Traffic) -> None:
    await asyncio.sleep(2)
    os.killpg(traffic.server.process.pid, signal.SIGSTOP)
    try:
        await asyncio.sleep(6)
    finally:
        os.killpg(traffic.server.process.pid, signal.SIGCONT)
    await asyncio.sleep(4)


HARDSHIPS = (
    Hardship("every actor ten times slower", _slow_device),
    Hardship("eight busy loops on the same cores", _busy_loops),
    Hardship("a prompt of the full context", _full_context),
    Hardship("17-tile images", _many_tiles, ("model.processor.size.longest_edge=2048",)),
    Hardship("1,000 requests at once", _crowd, ("api.queue_timeout_s=900",)),
    Hardship("the whole tree stopped for 6 s", _pause),
)
