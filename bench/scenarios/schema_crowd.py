"""Many requests under JSON schemas fill the KV cache of a GPTQ-Int8 model on two ranks.

In the report, answers under schemas of four and more fields ran away, the cache filled, and the
engine died. Here every second request is biased to write nothing but blanks, and the cache is far
too small for the crowd. Every answer must end by itself and follow its schema.
"""

import argparse
import asyncio
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jsonschema

from bench.checkpoints import builders
from bench.checkpoints.gptq import write_gptq
from bench.load import positive, run_load
from bench.scenarios import checks
from bench.scenarios.tokens import tokenize
from bench.structured import record_schema, response_format
from npu.config import hub
from npu.config.spec import read_spec
from supervisor.drill.client import Outcome, open_session
from supervisor.drill.server import Server

_CONF = "conf/qwen2-32b-gptq.toml"  # tensor parallel 2
_REQUESTS, _CACHE_TOKENS = 128, 4096
_SHORT_REQUESTS, _SHORT_CACHE_TOKENS = 12, 1024
_LONGEST_GAP = 5  # a newline and four spaces
_WAIT_S = 1800
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a GPTQ-Int8 checkpoint; default: a tiny Qwen2 with random weights")
    add("--requests", type=positive, help=f"default: {_REQUESTS}, or {_SHORT_REQUESTS} if short")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to the server")


def run(flags: argparse.Namespace) -> list[str]:
    requests = flags.requests or (_SHORT_REQUESTS if flags.short else _REQUESTS)
    cache_tokens = _SHORT_CACHE_TOKENS if flags.short else _CACHE_TOKENS
    with tempfile.TemporaryDirectory(prefix="s4-") as folder:
        model = flags.model or str(_random_model(Path(folder)))
        cache_mb = cache_tokens * read_spec(hub.locate(model)).kv_bytes_per_token / 2**20
        with Server(
            f"model.name={model}",
            f"model.max_len={cache_tokens}",  # One answer that ran away would fill the cache.
            f"engine.kv_cache_mb={cache_mb}",
            f"api.queue_timeout_s={_WAIT_S}",
            *flags.set,
            conf=_CONF,
        ) as server:
            return asyncio.run(_crowd(server, requests))


def longest_gap(text: str) -> int:
    """The most whitespace between two JSON tokens."""
    return max(map(len, re.findall(r"\s+", _STRING.sub('""', text))), default=0)


def flaw(outcome: Outcome, schema: Mapping[str, Any]) -> str | None:
    if outcome.finish_reason != "stop":
        return f"it ran on for {outcome.output_tokens} tokens"
    if (gap := longest_gap(outcome.text)) > _LONGEST_GAP:
        return f"it has {gap} blanks in a row"
    try:
        jsonschema.validate(json.loads(outcome.text), schema)
    except json.JSONDecodeError as error:
        return f"it is not JSON: {error}"
    except jsonschema.ValidationError as error:
        return f"it breaks its schema: {error.message}"
    return None


def _random_model(folder: Path) -> Path:
    quantized, _ = write_gptq(builders.qwen2(folder / "source"), folder)
    return quantized


async def _crowd(server: Server, requests: int) -> list[str]:
    schemas = [record_schema(number) for number in range(requests)]
    async with open_session() as session:
        blanks = {
            str(token): 100
            for blank in " \n"
            for token in await tokenize(session, server.url, prompt=blank, add_special_tokens=False)
        }
        bodies = [
            {
                "messages": [{"role": "user", "content": f"Write record {number} as JSON."}],
                "response_format": response_format(schema),
                "logit_bias": blanks if number % 2 else {},
                "temperature": 1,
                "seed": number,
            }
            for number, schema in enumerate(schemas)
        ]
        report = await run_load(session, server.url, bodies, requests, _WAIT_S)
    flaws = [
        f"answer {number} is wrong: {found}"
        for number, (outcome, schema) in enumerate(zip(report.outcomes, schemas, strict=True))
        if outcome.error is None and (found := flaw(outcome, schema))
    ]
    problems = checks.failures(report.outcomes) + flaws[:5] + await checks.leaks(server)

    actors = server.actors()
    ranks = [actor for actor in actors.values() if actor["role"] == "decode"]
    counters = ranks[0]["counters"]
    fields = [len(schema["properties"]) for schema in schemas]
    tokens = [outcome.output_tokens or 0 for outcome in report.outcomes]
    print(
        f"{requests} requests at once on {len(ranks)} ranks, under schemas of {min(fields)} to "
        f"{max(fields)} fields, {requests // 2} of them biased towards blanks.\n"
        f"{len(report.succeeded) - len(flaws)} ended by themselves and are valid: "
        f"{sum(tokens):,} tokens in {report.wall_s:.0f} s, and {max(tokens)} in the longest.\n"
        f"Most blanks in a row: {max(longest_gap(each.text) for each in report.outcomes)}.\n"
        f"Preemptions: {counters.get('preemptions', 0)}. KV blocks held at the end: "
        f"{counters.get('kv_blocks_used')} of {counters.get('kv_blocks')}. "
        f"Restarts: {sum(actor['restarts'] for actor in actors.values())}."
    )
    if not counters.get("preemptions"):
        problems.append("nothing was preempted, so the cache never filled")
    return problems + checks.restarts(server)
