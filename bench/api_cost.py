"""What the API actor costs, and what a gateway's scrape of /metrics every 50 ms takes from it.

python -m bench.api_cost

The model is the stand-in that does no work, so the API is as large a part of the whole as it can
be. The ratio of throughputs also includes the scraper's own CPU time, and the machine's noise. The
API's CPU time for a second of scrapes has neither.
"""

import asyncio
import http.client
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from urllib.parse import urlsplit

from bench.load import LoadError
from bench.speed.flags import parse_flags
from bench.speed.processes import cpu_s
from bench.speed.side import Side
from bench.speed.stage import TEXT_MODEL, Stage
from bench.speed.turns import Reading, take_turns
from supervisor.drill.prompts import Chat
from supervisor.drill.server import Server

SCRAPE_S = 0.05
_STREAMS, _TOKENS = 256, 128
_REPEATS = 40
_IDLE_S = 3.0


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse_flags("bench.api_cost", __doc__, argv)
    stage = Stage(flags.rounds, flags.set)
    with stage.serve(TEXT_MODEL, module="bench.speed.stand_in") as (server, side):
        api = [server.actors()["api-0"]["pid"]]

        def cost_s(work: Callable[[], object]) -> float:
            before_s = cpu_s(api)
            work()
            time.sleep(0.002)  # the API's CPU time is counted when it next sleeps
            return cpu_s(api) - before_s

        def asking(count: int, tokens_in: int, tokens_out: int) -> Callable[[], object]:
            chats = stage.texts(side, count, tokens_in)
            return lambda: asyncio.run(side.run(chats(), tokens_out))

        print(f"idle: {cost_s(lambda: time.sleep(_IDLE_S)) / _IDLE_S:.2%} of a core")
        for tokens in (32, 1024):
            median_s = statistics.median(cost_s(asking(1, tokens, 1)) for _ in range(_REPEATS))
            print(f"a request with {tokens} tokens in and 1 out: {median_s * 1e3:.1f} ms")
        for streams, tokens in ((1, 4096), (_STREAMS, 256)):
            each_s = cost_s(asking(streams, 32, tokens)) / streams / tokens
            print(f"a token, at {streams} at once: {each_s * 1e6:.0f} us")

        with closing(_connect(server)) as connection:
            costs_s = []
            for _ in range(_REPEATS):
                asking(1, 32, 1)()
                costs_s.append([cost_s(lambda: _scrape(connection)) for _ in range(2)])
        anew_s, kept_s = map(statistics.median, zip(*costs_s, strict=True))
        print(f"a scrape: {kept_s * 1e3:.2f} ms, or {anew_s * 1e3:.2f} ms if it is written anew")
        print(f"a second of scrapes under load: {kept_s / SCRAPE_S + anew_s:.2%} of a core")
        _compare_throughput(stage, server, side)


def _compare_throughput(stage: Stage, server: Server, side: Side) -> None:
    async def plain(chats: Sequence[Chat]) -> Reading:
        return await side.tokens_per_s(chats, _TOKENS)

    async def scraped(chats: Sequence[Chat]) -> Reading:
        load = asyncio.create_task(plain(chats))
        await asyncio.to_thread(_scrape_until, server, load.done)
        return await load

    turns, chats = {"scraped": scraped, "plain": plain}, stage.texts(side, _STREAMS, 32)
    result = asyncio.run(take_turns(turns, chats, stage.rounds, more_is_better=True))
    ratios = result.ratios
    print(
        f"{_STREAMS} streams: {result.median('scraped'):,.0f} tokens/s while scraped, "
        f"{statistics.median(ratios):.3f} of the rate without "
        f"({min(ratios):.3f} to {max(ratios):.3f})"
    )


def _scrape_until(server: Server, done: Callable[[], bool]) -> None:
    with closing(_connect(server)) as connection:
        while not done():
            _scrape(connection)
            time.sleep(SCRAPE_S - time.monotonic() % SCRAPE_S)


def _connect(server: Server) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)


def _scrape(connection: http.client.HTTPConnection) -> None:
    connection.request("GET", "/metrics")
    if b"vllm:num_requests_waiting" not in connection.getresponse().read():
        raise LoadError("/metrics lacks the series that a gateway reads")


if __name__ == "__main__":
    main()
