"""What the keeper, the checksums and the checks cost a busy tree and an idle one."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Sequence

from bench.integrity.load import check_counters, served
from bench.speed.processes import cpu_s, family
from supervisor.drill.questions import Question
from supervisor.drill.traffic import Traffic

_MOST_THROUGHPUT, _MOST_OF_A_CORE = 0.03, 0.05
_TURN_S = 20.0
# With neither of these, an engine takes no checksums of its blocks.
_UNCHECKED = ("supervisor.integrity_interval_s=0", "memory.keeper=false")


async def busy(settings: Sequence[str], flags: argparse.Namespace) -> list[str]:
    """Two servers take turns, with and without all that, so that both meet the same noise."""
    async with served(settings) as checked, served([*settings, *_UNCHECKED]) as plain:
        losses, checks_us, busy_s = [], 0, 0.0
        for _ in range(max(2, round(30 * flags.minutes / _TURN_S))):
            before, began = await check_counters(checked[0], "check_us"), time.monotonic()
            rate = await _tokens_per_s(*checked)
            after = await check_counters(checked[0], "check_us")
            checks_us += sum(after.values()) - sum(before.values())
            busy_s += time.monotonic() - began
            losses.append(1 - rate / await _tokens_per_s(*plain))
    share, loss = checks_us / 1e6 / busy_s, statistics.mean(losses)
    error = statistics.stdev(losses) / len(losses) ** 0.5
    print(f"The checks took {share:.1%} of the time.", end=" ")
    print(f"Throughput fell by {loss:.1%}, with a standard error of {error:.1%}.")
    if 2 * error >= _MOST_THROUGHPUT:
        return ["the throughput is too noisy to judge; use a quiet machine, or more --minutes"]
    is_over = max(share, loss - 2 * error) >= _MOST_THROUGHPUT
    return [f"they cost {_MOST_THROUGHPUT:.0%} or more"] if is_over else []


async def idle(settings: Sequence[str], flags: argparse.Namespace) -> list[str]:
    async with served(settings) as (traffic, _):
        pids = family(traffic.server.process.pid)
        rounds = sum((await check_counters(traffic, "check_rounds")).values())
        used_s = cpu_s(pids)
        await asyncio.sleep(seconds := 60 * flags.minutes)
        share = (cpu_s(pids) - used_s) / seconds
        rounds = sum((await check_counters(traffic, "check_rounds")).values()) - rounds
    print(f"{len(pids)} idle processes took {share:.1%} of a core, with {rounds} rounds of checks.")
    return [f"that is {_MOST_OF_A_CORE:.0%} or more"] if share >= _MOST_OF_A_CORE else []


async def _tokens_per_s(traffic: Traffic, clients: list[list[Question]]) -> float:
    first, began = len(traffic.ended), time.monotonic()
    async with traffic.running(clients):
        await asyncio.sleep(_TURN_S)
    tokens = sum(call.outcome.output_tokens or 0 for call in traffic.ended[first:])
    return tokens / (time.monotonic() - began)
