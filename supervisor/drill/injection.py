"""Injects one fault into one actor under load, and times what the clients see."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass

from supervisor.drill.client import LoadError
from supervisor.drill.faults import Entry, Fault, falls_with, replica_of
from supervisor.drill.targets import occupy, stage_behind
from supervisor.drill.traffic import Call, Traffic

# The target request may finish between being seen running and the injection.
_TRIES = 3
_AFTER_DEATH = ("restarting", "starting", "ready")


@dataclass(frozen=True)
class Injection:
    # From the injection to the last client's error, or to the verdict if no request failed.
    error_s: float
    # From that moment until the actor is ready, and until a new request that needs it is answered.
    ready_s: float
    answer_s: float
    problems: list[str]
    hurt: bool = True


async def inject(traffic: Traffic, name: str, fault: Fault, max_len: int) -> Injection:
    """Injects `fault` into the actor `name`. Raises LoadError if the tree does not recover."""
    for _ in range(_TRIES):
        result = await _inject_once(traffic, name, fault, max_len)
        if result.hurt or result.problems:
            break
    return result


async def _inject_once(traffic: Traffic, name: str, fault: Fault, max_len: int) -> Injection:
    before, first_call = await traffic.actors(), len(traffic.ended)
    actor, image = before[name], stage_behind(before[name], before) == "encoder"
    doomed = falls_with(name, before) if fault.kills else []

    def failures() -> list[Call]:
        return [call for call in traffic.ended[first_call:] if call.outcome.error]

    def restarted(*states: str) -> bool:
        now = traffic.server.actors()
        return all(
            now[each]["restarts"] > before[each]["restarts"] and now[each]["state"] in states
            for each in doomed
        )

    async def probe() -> Call:
        await (call := traffic.ask(traffic.question(8, 2, image=image))).end()
        return call

    async def answer() -> Call:
        """Retries a new request, since a stage is unavailable while its actor loads for long."""
        deadline = time.monotonic() + traffic.patience_s
        while (call := await probe()).outcome.error == "stage_unavailable":
            if time.monotonic() > deadline:
                break
        return call

    if fault.kills:
        await occupy(traffic, actor, before, max_len)
    injected_at, exposed = time.perf_counter(), list(traffic.in_flight)
    await asyncio.to_thread(fault.inflict, traffic.server, actor)
    if fault.kills:
        await traffic.until(f"a verdict on {name}", lambda: failures() or restarted(*_AFTER_DEATH))
    else:  # The fault acts on the actor's next piece of work, so send it some.
        while not failures():
            await probe()
            if time.perf_counter() - injected_at > traffic.patience_s:
                raise LoadError(f"{fault.kind} of {name} was never noticed")
    noticed_at = time.perf_counter()
    # A dying API closes the connections that it has accepted, so wait for its successor.
    newcomer = None if actor["role"] == "api" else asyncio.create_task(answer())
    await traffic.until(f"{name} to be ready again", lambda: restarted("ready"))
    ready_at = time.perf_counter()
    answered = await (newcomer or answer())
    for call in exposed:
        await call.end()

    hurt = [call for call in failures() if call.outcome.error != "stage_unavailable"]
    problems = [
        f"{call.id} got {call.outcome.error}: {call.outcome.error_message}"
        for call in hurt
        if not call.silent and not _names_the_cause(call, actor, fault)
    ]
    problems += _false_restarts(before, await traffic.actors(), doomed)
    if answered.outcome.error is not None:
        problems.append(f"the next request failed: {answered.outcome.error_message}")
    erred_at = max((call.ended_at for call in hurt), default=noticed_at)
    if hurt and not fault.kills:
        injected_at = max(injected_at, hurt[0].sent_at)
    return Injection(
        erred_at - injected_at,
        max(0.0, ready_at - erred_at) if fault.kills else 0.0,
        max(0.0, answered.ended_at - erred_at),
        problems,
        bool(hurt),
    )


def _names_the_cause(call: Call, actor: Entry, fault: Fault) -> bool:
    if call.outcome.error != fault.code_at(actor):
        return False
    is_rank = replica_of(actor["name"]) != actor["name"]
    return not (is_rank and fault.kills) or call.outcome.error_message.startswith(
        f"{actor['name']} "
    )


def _false_restarts(
    before: Mapping[str, Entry], after: Mapping[str, Entry], doomed: list[str]
) -> list[str]:
    return [
        f"{name} was restarted: {now['last_exit']['detail']}"
        for name, now in after.items()
        if now["restarts"] != before[name]["restarts"] + (name in doomed)
    ]
