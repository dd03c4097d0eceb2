"""Takes down the second host of conf/epd-two-hosts.toml in each way, in the middle of a stream.

The hosts are network namespaces, so it needs root, Ray and valkey-server.
"""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.hosts.namespaces import Host, Network
from bench.hosts.ray_cluster import RayCluster
from bench.hosts.stores import Store
from bench.speed.flags import make_parser
from supervisor.drill.client import open_session, stream_chat
from supervisor.drill.machine import describe_cpu
from supervisor.drill.server import Server

_TIMEOUT_S = 120
_QUESTION = {"messages": [{"role": "user", "content": "Tell me a story."}], "temperature": 0}


async def lose(server: Server, take_down: Callable[[], None], mend: Callable[[], None]) -> str:
    """Takes the host down, brings it back, and returns the cells of one row."""
    async with open_session() as session:
        short = _QUESTION | {"max_tokens": 8}
        before = await stream_chat(session, server.url, short, _TIMEOUT_S)
        endless = _QUESTION | {"ignore_eos": True}
        request = asyncio.create_task(stream_chat(session, server.url, endless, _TIMEOUT_S))
        await asyncio.sleep(1)
        injected_at = time.monotonic()
        take_down()
        error = (await request).error
        error_s = time.monotonic() - injected_at
        mend()
        mended_at = time.monotonic()
        server.wait_ready()
        ready_s = time.monotonic() - mended_at
        after = await stream_chat(session, server.url, short, _TIMEOUT_S)
    same = "yes" if after.error is None and after.text == before.text else "NO"
    return f"`{error}` | {error_s:.2f} | {ready_s:.1f} | {same}"


def _kill_raylet(host: Host) -> None:
    for pid in host.pids():
        if Path(f"/proc/{pid}/comm").read_text() == "raylet\n":
            os.kill(pid, signal.SIGKILL)


def main(argv: Sequence[str] | None = None) -> int:
    flags = make_parser("bench.lost_hosts", __doc__, rounds=1).parse_args(argv)
    if obstacle := RayCluster.obstacle() or Store.obstacle("valkey"):
        sys.exit(obstacle)
    with (
        Network("a", "b") as network,
        RayCluster(network) as ray,
        Store("valkey", network["a"]) as store,
        ray.serve(*store.keys, *flags.set, conf="conf/epd-two-hosts.toml") as server,
    ):

        def start_again() -> None:
            network["b"].kill()
            ray.start_node("b")

        ways: dict[str, tuple[Callable[[], None], Callable[[], None]]] = {
            "packets to it are lost": (lambda: network.drop("a", "b"), network.heal),
            "packets from it are lost": (lambda: network.drop("b", "a"), network.heal),
            "all its processes are killed": (network["b"].kill, start_again),
            "only Ray's raylet is killed": (lambda: _kill_raylet(network["b"]), start_again),
        }
        print("| fault | error | after, s | ready after its return, s | same answer |")
        print("|---|---|---|---|---|")
        for name, (take_down, mend) in [*ways.items()] * flags.rounds:
            print(f"| {name} | {asyncio.run(lose(server, take_down, mend))} |", flush=True)
    print(describe_cpu())
    return 0


if __name__ == "__main__":
    sys.exit(main())
