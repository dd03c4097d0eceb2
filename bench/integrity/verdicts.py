"""Whether corruption gets a verdict in time, and nothing else gets one."""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from bench.integrity.load import check_counters, served
from supervisor.drill.faults import CORRUPTIONS, FAULTS, replica_of
from supervisor.drill.integrity.trial import corrupt, corrupt_verdicts, note_reported
from supervisor.drill.traffic import Traffic

_LATE_SHARE = 0.01
_KILL, _KILL_EVERY_S = FAULTS[0], 60.0


async def detect(settings: Sequence[str], flags: argparse.Namespace) -> list[str]:
    """Each fault comes just after a round of checks, and so waits long for the next."""
    found_s, problems = defaultdict[str, list[float]](list), []
    async with served(settings) as (traffic, clients):
        actors, verdicts = await traffic.actors(), []
        async with traffic.running(clients):
            for seed in range(flags.seed, flags.seed + flags.trials):
                fault, began = CORRUPTIONS[seed % len(CORRUPTIONS)], time.time()
                names = [name for name in sorted(actors) if fault.applies(actors[name], actors)]
                await _next_round(traffic, name := random.Random(seed).choice(names))
                result = await corrupt(traffic, name, fault, seed)
                # The server keeps only its latest events.
                verdicts += await asyncio.to_thread(corrupt_verdicts, traffic.server, began)
                found_s[fault.kind].append(result.found_s)
                problems += result.problems
                news = f"seed {seed}: {fault.kind} of {name} in {result.found_s:.1f} s"
                print(news, file=sys.stderr, flush=True)
    for kind, times in found_s.items():
        middle_s = statistics.median(times)
        print(f"{kind}: {len(times)} trials, median {middle_s:.1f} s, longest {max(times):.1f} s")
    late = sum(each > flags.bound_s for times in found_s.values() for each in times)
    print(f"Found within {flags.bound_s:g} s: {flags.trials - late} of {flags.trials}.")
    note_reported(traffic.ended, verdicts)
    grades = Counter(call.grade for call in traffic.ended)
    print(f"Wrong answers: {grades['reported']} in a verdict's list, and {grades['wrong']} not.")
    if late > _LATE_SHARE * flags.trials:
        problems.append(f"{late} faults were found late")
    return problems + [f"{each.id} was wrong" for each in traffic.ended if each.grade == "wrong"]


async def soak(settings: Sequence[str], flags: argparse.Namespace) -> list[str]:
    """A worker is killed each minute, so that successors meet their predecessors' baselines."""
    end, rounds = time.monotonic() + 60 * flags.minutes, 0
    async with served(settings) as (traffic, clients):
        async with traffic.running(clients):
            for name in itertools.cycle(await check_counters(traffic, "check_rounds")):
                await asyncio.sleep(min(_KILL_EVERY_S, 15 * flags.minutes))
                if time.monotonic() > end:
                    break
                actor = (await traffic.actors())[name]
                rounds += actor["counters"].get("check_rounds", 0)
                _KILL.inflict(traffic.server, actor)
            rounds += sum((await check_counters(traffic, "check_rounds")).values())
        events = (await traffic.admin("/admin/events"))["events"]
    doubts = [e for e in events if e["reason"] == "corrupt" or e["event"] == "canary_unconfirmed"]
    print(f"{rounds} rounds of checks beside {len(traffic.ended):,} requests.", end=" ")
    print(f"False verdicts and unconfirmed mismatches: {len(doubts)}.")
    problems = [f"{each['actor']}: {each['detail']}" for each in doubts]
    return problems if rounds else ["no check has run"]


async def _next_round(traffic: Traffic, name: str) -> None:
    def rounds() -> int:
        actors = traffic.server.actors()
        members = (each for key, each in actors.items() if replica_of(key) == replica_of(name))
        return sum(each["counters"].get("check_rounds", 0) for each in members)

    before = await asyncio.to_thread(rounds)
    await traffic.until(f"a round of checks on {name}", lambda: rounds() > before)
