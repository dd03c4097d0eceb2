"""Gets a request running on an actor, so that a fault injected there affects a client."""

import asyncio
from collections.abc import Mapping

from supervisor.drill.client import LoadError
from supervisor.drill.faults import Entry, falls_with, replica_of, roles_of
from supervisor.drill.traffic import Call, Traffic

_TRIES = 50
_LONG = 4000
_LEAST_BLOCK = 16
# What a request waits for while an actor of that role works on it.
_AT_WORK = {
    "encoder": "the embeddings of its images",
    "prefill": "its prefill",
    "decode": "its next token",
}


def stage_behind(actor: Entry, actors: Mapping[str, Entry]) -> str:
    """The stage whose requests need this actor."""
    if actor["role"] == "transfer":
        return next((role for role in ("prefill", "encoder") if role in roles_of(actors)), "decode")
    if actor["role"] == "keeper":
        roles = {actors[name]["role"] for name in falls_with(actor["name"], actors)}
        return next((role for role in ("decode", "prefill", "encoder") if role in roles), "decode")
    return "decode" if actor["role"] == "api" else str(actor["role"])


async def occupy(traffic: Traffic, actor: Entry, actors: Mapping[str, Entry], max_len: int) -> None:
    """Returns once a long request is running on `actor`. Raises LoadError."""
    # A prompt that is too long for prefill's cache would skip that stage.
    blocks = (each["counters"].get("kv_blocks") for each in actors.values())
    capacity = min([max_len, *(_LEAST_BLOCK * count for count in blocks if count)])
    stage, long = stage_behind(actor, actors), min(_LONG, capacity // 2)
    length, tokens = {"encoder": (8, 1), "prefill": (long, 1), "decode": (8, long)}[stage]
    # Requests that went to another replica keep running, so that the router prefers this one.
    strays: list[Call] = []
    try:
        for _ in range(_TRIES):
            call = traffic.ask(traffic.question(length, tokens, image=stage == "encoder"))
            place = await _place_of(traffic, call, stage)
            if place and (actor["role"] != stage or place == replica_of(actor["name"])):
                return
            if call.outcome.error is not None:
                raise LoadError(
                    f"a request failed before its fault was injected: {call.outcome.error_message}"
                )
            strays.append(call)
    finally:
        for stray in strays:
            stray.task.cancel()
    raise LoadError(f"none of {_TRIES} requests stayed at {actor['name']} for long enough")


async def _place_of(traffic: Traffic, call: Call, stage: str) -> str | None:
    """The replica of `stage` that is running `call`, or None if it was not seen there."""
    server = traffic.server

    def entry() -> Entry | None:
        requests = server.admin("/admin/requests")["requests"]
        return next((each for each in requests if each["id"] == call.id), None)

    def place() -> str | None:
        now = entry()
        there = now and (now["stage"], now["waiting_for"]) == (stage, _AT_WORK[stage])
        return now["actor"] if now and there else None

    name = await traffic.until(f"a request to reach {stage}", lambda: call.task.done() or place())
    if not isinstance(name, str):
        return None

    def steps() -> int:
        return int(server.actors()[name]["counters"].get("steps", 0))

    if stage == "prefill":  # a request's KV transfer starts only after its first step
        before = await asyncio.to_thread(steps)
        await traffic.until("the prefill", lambda: place() != name or steps() > before + 1)
    elif stage == "decode":  # a successor's death before its first step ends its keeper too
        await traffic.until("a step of decode", lambda: place() != name or steps() > 0)
    return None if call.task.done() else replica_of(name)
