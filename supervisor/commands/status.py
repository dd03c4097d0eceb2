"""Prints the actors of a running server."""

import json
from typing import Any

from supervisor.commands.admin_port import (
    AdminPort,
    Failure,
    is_model,
    parse,
    parser_for,
    replica_of,
    run,
)
from supervisor.telemetry.logs import printable

_HEAD = "ACTOR,STATE,HOST,DEVICE,PID,RESTARTS,HEARTBEAT,IN FLIGHT,QUEUED,USE,AT WORK IN"
# The status page's words for an actor that serves, but is nearing a time-out.
_SYMPTOMS = {"silent": "stuck", "stalled": "stuck", "waiting": "waiting"}


def main(argv: list[str]) -> int:
    parser = parser_for("status", __doc__)
    parser.add_argument("--json", action="store_true", help="prints GET /admin/actors instead")
    parser.add_argument("name", metavar="NAME", nargs="?", help="only this actor, replica or stage")
    flags = parse(parser, argv)

    def status(port: AdminPort) -> str:
        answer = port.actors()
        if flags.name is not None and not is_model(flags.name):
            answer["actors"] = _named(answer["actors"], flags.name)
        if flags.json:
            return json.dumps(answer, indent=2)
        parts = [table(answer["actors"])]
        if reload := answer.get("reload"):
            parts.append(printable(f"a reload is under way: {reload['step']}"))
            others = reload["others"] if flags.name is None else ()
            parts += [f"generation {o['generation']}:\n{table(o['actors'])}" for o in others]
        return "\n\n".join(parts)

    return run(flags, status)


def _named(actors: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    if found := [each for each in actors if name in (each["name"], each["role"], replica_of(each))]:
        return found
    known = ", ".join(each["name"] for each in actors)
    raise Failure(f"no actor or stage is named {name!r}; there are {known}")


def table(actors: list[dict[str, Any]]) -> str:
    rows = [_HEAD.split(","), *map(_row, actors)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    exits = [
        f"{actor['name']} last ended as {last['reason']}: {last['detail']}"
        for actor in actors
        if (last := actor["last_exit"]) is not None
    ]
    return "\n".join(map(printable, [*lines, *([""] if exits else []), *exits]))


def _row(actor: dict[str, Any]) -> list[str]:
    counters, age_s, activity = actor["counters"], actor["heartbeat_age_s"], actor["activity"]
    use = None
    if counters.get("kv_blocks"):
        use = f"KV {counters['kv_blocks_used'] / counters['kv_blocks']:.0%}"
    elif counters.get("capacity_bytes"):
        use = f"store {counters['leased_bytes'] / counters['capacity_bytes']:.0%}"
    if activity and actor["progress_age_s"] >= 1:
        activity += f", for {actor['progress_age_s']:.1f} s"
    cells = (
        actor["name"],
        _SYMPTOMS.get(actor["symptom"], actor["state"]),
        actor["host"],
        ",".join(actor["devices"]) or None,
        *(actor[key] for key in ("pid", "restarts")),
        None if age_s is None else f"{age_s:.1f} s",
        *(actor[key] for key in ("in_flight", "mailbox_depth")),
        use,
        activity,
    )
    return ["-" if cell is None else str(cell) for cell in cells]
