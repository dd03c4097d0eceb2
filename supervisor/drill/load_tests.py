"""Load tests, which make a healthy tree slow. None may cause a restart or fail a request.

Each test returns its name for the table.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from supervisor.drill.client import Outcome
from supervisor.drill.prompts import made_up_photo
from supervisor.drill.questions import Question
from supervisor.drill.traffic import Traffic
from supervisor.process.linux import die_with_parent
from supervisor.runtime.fault_injection import SLOW_S, SLOWDOWN

CROWD = 1000
_MOST_LOOPS = 256
_EDGE = 2048
_PAUSE_S = 6


async def _slow_device(traffic: Traffic, max_len: int) -> str:
    for name in await traffic.actors():
        await traffic.admin(f"/admin/actors/{name}/fault", {"kind": "slow"})
    await _long_prompt(traffic, max_len, at_least_s=SLOW_S)
    return f"every actor {SLOWDOWN} times slower"


async def _busy_loops(traffic: Traffic, max_len: int) -> str:
    command = sys.executable, "-S", "-c", "while True: pass"
    cores, loops = len(os.sched_getaffinity(0)), []
    try:
        for _ in range(min(4 * cores, _MOST_LOOPS)):
            tie = partial(die_with_parent, os.getpid())
            loops.append(await asyncio.create_subprocess_exec(*command, preexec_fn=tie))
        await _long_prompt(traffic, max_len, at_least_s=20)
    finally:
        for loop in loops:
            if loop.returncode is None:
                loop.kill()
        for loop in loops:
            await loop.wait()
    return f"{len(loops)} busy loops on the same cores"


async def _full_context(traffic: Traffic, max_len: int) -> str:
    async def ask(words: int) -> Outcome:
        # A repeated word adds the same number of tokens each time, in any vocabulary.
        chat = [{"role": "user", "content": " ".join(["time"] * words)}]
        return await traffic.ask(Question(chat, 4)).end()

    short, longer = [(await ask(words)).prompt_tokens or 0 for words in (1, 2)]
    outcome = await ask(1 + (max_len - 4 - short) // max(1, longer - short))
    return f"a prompt of {outcome.prompt_tokens or 0:,} tokens, in a context of {max_len:,}"


async def _large_image(traffic: Traffic, max_len: int) -> str:
    question = replace(traffic.question(8, 4), photo=made_up_photo(_EDGE), detail="high")
    outcome = await traffic.ask(question).end()
    return f"an image of {_EDGE} by {_EDGE} pixels, in {outcome.prompt_tokens or 0:,} tokens"


async def _crowd(traffic: Traffic, max_len: int) -> str:
    for call in [traffic.ask(traffic.question(8, 4)) for _ in range(CROWD)]:
        await call.end()
    return f"{CROWD:,} requests at once"


async def _pause(traffic: Traffic, max_len: int) -> str:
    await asyncio.sleep(2)
    os.killpg(traffic.server.process.pid, signal.SIGSTOP)
    try:
        await asyncio.sleep(_PAUSE_S)
    finally:
        os.killpg(traffic.server.process.pid, signal.SIGCONT)
    await asyncio.sleep(4)
    return f"the whole tree stopped for {_PAUSE_S} s"


async def _long_prompt(traffic: Traffic, max_len: int, at_least_s: float) -> None:
    call = traffic.ask(traffic.question(min(1000, max_len // 2), 8))
    await asyncio.gather(call.end(), asyncio.sleep(at_least_s))


LOAD_TESTS: dict[str, Callable[[Traffic, int], Awaitable[str]]] = {
    "slow": _slow_device,
    "busy": _busy_loops,
    "context": _full_context,
    "image": _large_image,
    "crowd": _crowd,
    "pause": _pause,
}
