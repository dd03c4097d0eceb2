"""The pace of a plain stream beside 32 schema requests, over its pace beside 32 plain requests.

    python -m bench.structured

The two crowds take turns, with prompts and answers of the same lengths. Pace is measured while
all 33 are decoding. Every schema is new to the server, so that none has a warm matcher.
"""

import asyncio
import itertools
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from bench.load import LoadError, chat_body
from bench.speed.flags import parse_flags
from supervisor.drill.client import open_session, stream_chat
from supervisor.drill.prompts import Prompts
from supervisor.drill.server import Server, ServerError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CROWD = 32
PROMPT_WORDS = 8
OUTPUT_TOKENS = 64

_FIELDS: tuple[dict[str, Any], ...] = (
    {"type": "string", "maxLength": 16},
    {"type": "integer", "minimum": 0, "maximum": 9999},
    {"type": "boolean"},
    {"enum": ["low", "medium", "high"]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "array", "items": {"type": "string", "maxLength": 6}, "maxItems": 2},
)


@dataclass(frozen=True)
class Turn:
    """Chunks a second, while every request of the turn was decoding."""

    stream: float
    crowd: float


def record_schema(number: int) -> dict[str, Any]:
    """An object of 4 to 20 required fields, each of bounded length. No two are the same."""
    fields = {
        f"f{number}_{index}": _FIELDS[(number + index) % len(_FIELDS)]
        for index in range(4 + number % 17)
    }
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


def response_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}


def paces(chunk_times_s: Sequence[Sequence[float]]) -> list[float]:
    """Each stream's chunks a second, from when the last has begun until the first has ended."""
    begin = max(times[0] for times in chunk_times_s)
    end = min(times[-1] for times in chunk_times_s)
    if end <= begin:
        raise LoadError("the requests never all decoded at once")
    return [sum(begin < at <= end for at in times) / (end - begin) for times in chunk_times_s]


async def measure(url: str, rounds: int) -> list[tuple[Turn, Turn]]:
    """For each round, the turn beside plain requests and the turn beside schema requests."""
    prompts, numbers = Prompts(), itertools.count()

    def body(constrained: bool, tokens: int) -> dict[str, Any]:
        plain = chat_body(MODEL, prompts.messages(PROMPT_WORDS), tokens)
        if not constrained:
            return plain
        # Too many records to finish, so that the crowd stays whole.
        records = {"type": "array", "items": record_schema(next(numbers)), "minItems": 8}
        return plain | {"response_format": response_format(records)}

    async with open_session() as session:

        async def turn(constrained: bool) -> Turn:
            crowd = [body(constrained, OUTPUT_TOKENS) for _ in range(CROWD)]
            bodies = [body(False, OUTPUT_TOKENS), *crowd]
            stream, *others = paces(
                await asyncio.gather(*(_times(session, url, b) for b in bodies))
            )
            return Turn(stream, statistics.mean(others))

        await _times(session, url, body(True, 4))  # the first grammar loads the tokenizers
        turns = []
        for number in range(rounds):
            # Neither crowd always goes first, so a steady drift favours neither.
            order = (True, False) if number % 2 else (False, True)
            found = {constrained: await turn(constrained) for constrained in order}
            turns.append((found[False], found[True]))
            print(
                f"round {number + 1}: plain {found[False]}, schemas {found[True]}", file=sys.stderr
            )
        return turns


def table(turns: Sequence[tuple[Turn, Turn]]) -> str:
    rows = {
        "the plain stream": [(plain.stream, schemas.stream) for plain, schemas in turns],
        "one of the crowd": [(plain.crowd, schemas.crowd) for plain, schemas in turns],
    }
    lines = [
        f"| chunks/s of | {CROWD} plain requests | {CROWD} schema requests | ratio | range |",
        "|---|---|---|---|---|",
    ]
    for name, pairs in rows.items():
        plain, schemas = map(statistics.median, zip(*pairs, strict=True))
        ratios = [b / a for a, b in pairs]
        lines.append(
            f"| {name} | {plain:.1f} | {schemas:.1f} "
            f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )
    return "\n".join(lines)


async def _times(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> list[float]:
    """When each of the request's chunks came, on a clock that all requests share."""
    sent = time.perf_counter()
    outcome = await stream_chat(session, url, body)
    if outcome.error is not None:
        raise LoadError(f"a request failed with {outcome.error}: {outcome.error_message}")
    if outcome.output_tokens != body["max_tokens"] or not outcome.chunk_times_s:
        raise LoadError(f"a request ended after {outcome.output_tokens} tokens: {outcome.text!r}")
    return [sent + at for at in outcome.chunk_times_s]


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_flags("bench.structured", __doc__, argv)
    try:
        with Server(f"model.name={MODEL}", *args.set) as server:
            turns = asyncio.run(measure(server.url, args.rounds))
    except (LoadError, ServerError) as error:
        print(error, file=sys.stderr)
        return 1
    print(table(turns))
    settings = ", ".join([MODEL, *args.set])
    print(f"\nMedians of {args.rounds} rounds. {settings}, {OUTPUT_TOKENS} tokens out.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
