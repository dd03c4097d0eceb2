"""Floods a server with requests that cost far more memory than they cost their clients.

    python -m bench.memory

Each load runs alone, and then all run at once, beside a small request every half second. It exits 1
if a small request fails, an actor restarts, the API grows by more than api.max_memory_mb, or the
tree outgrows its memory plan. It sets no cap: it samples the tree's summed PSS. Small KV caches
keep the plan tight, since a cache that is never filled would hide what the floods take.
"""

import argparse
import asyncio
import io
import re
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from PIL import Image

from bench.load import positive
from bench.speed.processes import family, summed_pss_bytes
from supervisor.drill.client import open_session, stream_chat
from supervisor.drill.machine import describe_cpu
from supervisor.drill.prompts import Prompts, with_image
from supervisor.drill.server import ONE_TILE, Server, ServerError
from supervisor.drill.sustained import flood
from supervisor.drill.tables import head, row
from supervisor.process.linux import raise_file_limit

Load = Callable[[], Awaitable[flood.Ends]]

_MB = 2**20
_SETTINGS = ("model.max_len=8192", "engine.kv_cache_mb=192", "api.queue_timeout_s=3600")
_EDGE = 7000
_SAMPLE_S, _SMALL_EVERY_S = 0.1, 0.5


def loads(server: Server, times: int) -> dict[str, Load]:
    Image.new("RGB", (_EDGE, _EDGE), "teal").save(png := io.BytesIO(), "PNG")

    def images() -> Awaitable[flood.Ends]:
        chats = (with_image(Prompts().messages(8), png.getvalue()) for _ in range(8 * times))
        bodies = [msgspec.json.encode({"messages": chat, "max_tokens": 1}) for chat in chats]
        return flood.post_all(server, "/v1/chat/completions", bodies)

    alone: dict[str, Load] = {
        f"{40 * times} unfinished uploads of 63 MiB": lambda: flood.unfinished_uploads(
            server, 40 * times, flood.BODY_BYTES, hold_s=30
        ),
        f"{40 * times} gzip bodies of 64 KB": lambda: flood.compressed_bodies(server, 40 * times),
        f"{times} times 128 echoes of 8,000 tokens": lambda: flood.wide_answers(
            server, times, 8000
        ),
        f"{8 * times} PNGs of 49 megapixels": images,
    }

    async def together() -> flood.Ends:
        return sum(await asyncio.gather(*(load() for load in alone.values())), flood.Ends())

    return alone | {"all at once": together}


async def measure(server: Server, times: int, plan_mb: int, budget_mb: float) -> list[str]:
    """Prints a row for each load, and returns the problems."""
    problems: list[str] = []
    api = server.actors()["api-0"]["pid"]
    at_rest_mb = _status_mb(api, "VmRSS")
    print(f"The plan is {plan_mb:,} MB. The API takes {at_rest_mb:.0f} MB at rest.\n")
    head("load", "how they ended", "tree, MB", "API, MB", "small requests", "slowest, s")
    for title, load in loads(server, times).items():
        Path(f"/proc/{api}/clear_refs").write_text("5")  # noqa: ASYNC240 (resets VmHWM)
        running = asyncio.ensure_future(load())
        tree_mb, (waits_s, errors) = await asyncio.gather(
            asyncio.to_thread(_peak_mb, server, running.done), _small_requests(server, running)
        )
        if restarted := [name for name, each in server.actors().items() if each["restarts"]]:
            return [*problems, f"{title}: {', '.join(restarted)} restarted"]
        ends, api_mb = running.result(), _status_mb(api, "VmHWM")
        answered = f"{len(waits_s) - len(errors)} of {len(waits_s)}"
        row(
            title,
            flood.describe(ends),
            f"{tree_mb:,.0f}",
            f"{api_mb:.0f}",
            answered,
            f"{max(waits_s):.1f}",
        )
        found = [f"a small request failed: {error}" for error in dict.fromkeys(errors)]
        if tree_mb > plan_mb:
            found.append(f"the tree took {tree_mb:,.0f} MB")
        if api_mb - at_rest_mb > budget_mb:
            found.append(f"the API grew by {api_mb - at_rest_mb:.0f} MB")
        if not ends.keys() <= {200, 400, 408, 429}:
            found.append(f"they ended as {flood.describe(ends)}")
        problems += (f"{title}: {problem}" for problem in found)
    return problems


async def _small_requests(
    server: Server, load: "asyncio.Future[flood.Ends]"
) -> tuple[list[float], list[str]]:
    waits_s, errors, prompts = [], [], Prompts()
    async with open_session() as session:
        while not load.done():
            body = {"messages": prompts.messages(8), "max_tokens": 4}
            outcome = await stream_chat(session, server.url, body, timeout_s=120)
            waits_s.append(outcome.end_s)
            errors += [outcome.error_message] * (outcome.error is not None)
            await asyncio.wait([load], timeout=_SMALL_EVERY_S)
    return waits_s, errors


def _peak_mb(server: Server, done: Callable[[], bool]) -> float:
    peak, pids = 0, family(server.process.pid)
    while not done():
        with suppress(FileNotFoundError, ProcessLookupError):  # a restart, which is reported
            peak = max(peak, summed_pss_bytes(pids))
        time.sleep(_SAMPLE_S)
    return peak / _MB


def _status_mb(pid: int, field: str) -> float:
    [kilobytes] = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) / 1024


def _plan(settings: Sequence[str]) -> tuple[int, float]:
    """The plan's total and the API's budget, in MB, as --check prints them."""
    command = [sys.executable, "-m", "supervisor", "--conf", ONE_TILE, "--check"]
    done = subprocess.run(
        [*command, *(f"--set={each}" for each in settings)], capture_output=True, text=True
    )
    if not (found := re.search(r"host memory: ([\d,]+) MB.* answers ([\d,.]+)", done.stdout)):
        raise ServerError(done.stderr.strip())
    total, budget = (each.replace(",", "") for each in found.groups())
    return int(total), float(budget)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.memory",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--times", type=positive, default=10, help="scales every load")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to the server"
    )
    flags = parser.parse_args(argv)
    raise_file_limit()
    settings = *_SETTINGS, *flags.set
    try:
        plan_mb, budget_mb = _plan(settings)
        with Server(*settings, conf=ONE_TILE) as server:
            problems = asyncio.run(measure(server, flags.times, plan_mb, budget_mb))
    except ServerError as error:
        problems = [str(error)]
    print("", *problems or ["All held."], f"On {describe_cpu()}.", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
