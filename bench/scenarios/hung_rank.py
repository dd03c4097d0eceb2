"""One of four ranks hangs while Qwen2.5-VL reads a prompt that nearly fills its context.

In the report, one call to the workers timed out and the whole server died. Here the client must
be told which rank hung, only that rank's group may restart, and the answer must be the same
afterwards. The report's memory use of 1.0 must be refused at start.
"""

import argparse
import asyncio
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from bench.checkpoints import builders
from bench.scenarios import checks
from bench.scenarios.probe import Probe
from bench.scenarios.questions import sign
from bench.scenarios.tokens import chat_of_length
from supervisor.drill.client import LoadError, Outcome, open_session, stream_chat
from supervisor.drill.prompts import Chat
from supervisor.drill.server import Server

_CONF = "conf/qwen2.5-vl-72b-tp4.toml"  # tensor parallel 4, and a context of 20,000
_GROUP = [f"decode-0.rank-{rank}" for rank in range(4)]
_GUILTY = _GROUP[2]
_QUESTION = "图片里写的是什么。请用中文回答。"
_PROMPT_TOKENS = 19_500
_SHORT_PROMPT_TOKENS = 1_500
_OUTPUT_TOKENS = 16
_BOUND_S = 4
_DEADLINE_S = 120


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a Qwen2.5-VL; default: a tiny one with random weights")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to the server")


def run(flags: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="s3-") as folder:
        model = flags.model or builders.qwen2_5_vl(Path(folder), max_position_embeddings=32768)
        settings = [
            f"model.name={model}",
            "api.allowed_media_hosts=127.0.0.1",
            "admin.faults=true",
            "engine.prefix_cache=false",  # so that the faulted request computes its prompt
            *flags.set,
        ]
        problems = _overcommit(settings)
        with Server(*settings, conf=_CONF) as server:
            return problems + asyncio.run(_hang_a_rank(server, short=flags.short))


def _overcommit(settings: Sequence[str]) -> list[str]:
    # With so many sequences even a tiny model's KV takes all that it may, as a large model's does.
    greedy = "memory.fraction=1.0", "engine.max_sequences=1000000"
    with Server(*settings, *greedy, conf=_CONF, wait=False) as server:
        try:
            status = server.process.wait(_DEADLINE_S)
        except subprocess.TimeoutExpired:
            return ["memory.fraction=1.0 was not refused"]
    last_line = server.log().strip().rpartition("\n")[2]
    print(f"With memory.fraction=1.0, status {status}: {last_line}")
    refused = status == 2 and "the memory plan does not fit" in last_line
    return [] if refused else ["memory.fraction=1.0 was not refused for its memory plan"]


async def _hang_a_rank(server: Server, *, short: bool) -> list[str]:
    async with (
        open_session() as session,
        _served(sign("VIGIL 2024")) as image_url,
        Probe(f"{server.url}/health", 200) as health,
    ):
        length = _SHORT_PROMPT_TOKENS if short else _PROMPT_TOKENS
        chat = await chat_of_length(session, server.url, lambda t: _chat(image_url, t), length)

        async def ask(tokens: int | None) -> Outcome:
            body = {"messages": chat, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
            return await stream_chat(session, server.url, body)

        before = await ask(_OUTPUT_TOKENS)
        if problems := checks.failures([before], "requests before the fault"):
            return problems
        await checks.counted(server, "decode", "started", 1)
        problems += await checks.leaks(server)
        steps = await _steps(server)
        chunks = steps - _OUTPUT_TOKENS + 1
        print(
            f"An image URL and a Chinese question, {before.prompt_tokens:,} tokens in all, were "
            f"prefilled in {chunks} chunks by {len(_GROUP)} ranks and answered in "
            f"{before.end_s:.1f} s."
        )
        if chunks < 2 or not before.text:
            problems.append(f"{chunks} chunks and the answer {before.text!r} prove nothing")

        # With no cap on its answer, the request cannot end before the fault takes effect.
        request = asyncio.create_task(ask(None))
        while not request.done() and await _steps(server) < steps + chunks // 2:
            await asyncio.wait([request], timeout=0.05)
        if request.done():
            raise LoadError(f"the request ended before the fault: {request.result()}")
        problems += await _inject(server, request, bound_s=_DEADLINE_S if short else _BOUND_S)
        after = await ask(_OUTPUT_TOKENS)
    print(f"The answer afterwards is {'the same' if after.text == before.text else 'another'}.")
    print(f"/health: {health.summary()}.")
    if after.text != before.text:
        problems.append(f"the answer was {before.text!r} before the fault, and is {after.text!r}")
    problems += checks.failures([after], "requests after the fault") + health.problems()
    return problems + await checks.leaks(server) + checks.restarts(server, _GROUP)


async def _inject(server: Server, request: asyncio.Task[Outcome], bound_s: float) -> list[str]:
    """Hangs a rank, and returns the problems once the tree has recovered."""
    injected_at = time.monotonic()
    await asyncio.to_thread(server.admin, f"/admin/actors/{_GUILTY}/fault", {"kind": "hang"})
    outcome = await request
    told_s = time.monotonic() - injected_at
    print(
        f"{_GUILTY} hung in the {'answer' if outcome.text else 'prompt'}. After {told_s:.2f} s "
        f"the client had {outcome.error}: {outcome.error_message}"
    )
    await asyncio.to_thread(server.wait_ready)
    restarted = [name for name, actor in server.actors().items() if actor["restarts"]]
    print(f"Ready {time.monotonic() - injected_at - told_s:.1f} s later.", end=" ")
    print(f"Restarted: {', '.join(restarted) or 'nothing'}.")
    problems = []
    if outcome.error != "actor_hung" or not outcome.error_message.startswith(_GUILTY):
        problems.append(f"the client was not told that {_GUILTY} hung")
    if told_s > bound_s:
        problems.append(f"the client waited {told_s:.2f} s, and the bound is {bound_s} s")
    return problems


async def _steps(server: Server) -> int:
    actors = await asyncio.to_thread(server.actors)
    return int(actors[_GROUP[0]]["counters"].get("steps", 0))


def _chat(image_url: str, notes: str) -> Chat:
    image = {"type": "image_url", "image_url": {"url": image_url}}
    return [{"role": "user", "content": [image, {"type": "text", "text": f"{notes}\n{_QUESTION}"}]}]


@asynccontextmanager
async def _served(png: bytes) -> AsyncIterator[str]:
    """Serves `png` on a spare loopback port, and yields its URL."""

    async def answer(_: web.BaseRequest) -> web.Response:
        return web.Response(body=png, content_type="image/png")

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    try:
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/sign.png"
    finally:
        await runner.cleanup()
