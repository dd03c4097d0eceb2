"""A closed-loop load generator for any OpenAI-compatible server.

    python -m bench.load --url http://127.0.0.1:8000 --concurrency 16 --requests 64

It exits 1 if any request failed. OPENAI_API_KEY, if set, is sent as the bearer key.
"""

import argparse
import asyncio
import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from supervisor.drill.client import LoadError, Outcome, api_root, open_session, stream_chat
from supervisor.drill.prompts import Prompts

__all__ = [
    "LoadError",
    "Outcome",
    "Report",
    "chat_body",
    "open_session",
    "run_load",
    "stream_chat",
    "words_for",
]


@dataclass(frozen=True)
class Report:
    outcomes: list[Outcome]  # in the order of the requests
    wall_s: float

    @property
    def succeeded(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.error is None]

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.error is not None]

    @property
    def tokens_per_s(self) -> float:
        """Output tokens over the whole run. Those of a request that failed count for nothing."""
        return sum(outcome.output_tokens or 0 for outcome in self.succeeded) / self.wall_s

    def summary(self) -> str:
        good = self.succeeded
        lines = [f"{len(good)} of {len(self.outcomes)} requests succeeded in {self.wall_s:.2f} s"]
        examples = {outcome.error: outcome.error_message for outcome in self.failed}
        for code, count in Counter(outcome.error for outcome in self.failed).most_common():
            lines.append(f"{count} failed with {code}: {examples[code]}")
        if any(outcome.output_tokens is None for outcome in good):
            lines.append("tokens are not counted, since the server sent no usage")
        elif good:
            tokens_in = sum(outcome.prompt_tokens or 0 for outcome in good) / len(good)
            tokens_out = sum(outcome.output_tokens or 0 for outcome in good) / len(good)
            lines.append(
                f"{self.tokens_per_s:.1f} output tokens/s; "
                f"{tokens_in:.0f} tokens in and {tokens_out:.0f} out on average"
            )
        times_s = {
            "first token": [o.first_token_s for o in good if o.first_token_s is not None],
            "between chunks": [b - a for o in good for a, b in itertools.pairwise(o.chunk_times_s)],
            "whole request": [o.end_s for o in good],
        }
        for name, values in times_s.items():
            if values:
                median, p99, worst = np.percentile(values, [50, 99, 100]) * 1000
                lines.append(f"{name}: median {median:.1f} ms, p99 {p99:.1f}, worst {worst:.1f}")
        return "\n".join(lines)


def chat_body(model: str, messages: list[dict[str, Any]], output_tokens: int) -> dict[str, Any]:
    """A greedy request for exactly `output_tokens`, on a server that knows ignore_eos."""
    return {
        "model": model,
        "messages": messages,
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
    }


async def run_load(
    session: aiohttp.ClientSession,
    url: str,
    bodies: Sequence[Mapping[str, Any]],
    concurrency: int,
    timeout_s: float = 600,
) -> Report:
    """Sends every body, keeping `concurrency` of them in flight."""
    slots = asyncio.Semaphore(concurrency)

    async def send(body: Mapping[str, Any]) -> Outcome:
        async with slots:
            return await stream_chat(session, url, body, timeout_s)

    started = time.perf_counter()
    outcomes = await asyncio.gather(*map(send, bodies))
    return Report(outcomes, time.perf_counter() - started)


async def words_for(
    session: aiohttp.ClientSession, url: str, model: str, input_tokens: int, timeout_s: float = 600
) -> int:
    """How many words make a prompt of `input_tokens`. One request shows what the template adds."""
    fewest = 2
    body = chat_body(model, Prompts().messages(fewest), output_tokens=1)
    probe = await stream_chat(session, url, body, timeout_s)
    if probe.error:
        raise LoadError(f"the first request failed with {probe.error}: {probe.error_message}")
    return fewest + max(0, input_tokens - (probe.prompt_tokens or fewest))


async def _first_model(session: aiohttp.ClientSession, url: str, timeout_s: float) -> str:
    models = f"{api_root(url)}/models"
    try:
        async with asyncio.timeout(timeout_s), session.get(models, raise_for_status=True) as answer:
            return str((await answer.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, LookupError, ValueError) as error:
        raise LoadError(f"{models} names no model: {str(error) or 'no answer'}") from None


async def _measure(args: argparse.Namespace) -> Report:
    prompts = Prompts(args.images)
    async with open_session(os.environ.get("OPENAI_API_KEY")) as session:
        model = args.model or await _first_model(session, args.url, args.timeout_s)
        words = await words_for(session, args.url, model, args.input_tokens, args.timeout_s)
        bodies = [
            chat_body(model, prompts.messages(words), args.output_tokens)
            for _ in range(args.requests)
        ]
        return await run_load(session, args.url, bodies, args.concurrency, args.timeout_s)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.load",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--url", required=True, help="the server, with or without /v1")
    add("--model", help="default: the first that the server lists")
    add("--concurrency", type=positive, default=1, help="requests in flight (%(default)s)")
    add("--requests", type=positive, default=16, help="requests in all (%(default)s)")
    add("--input-tokens", type=positive, default=128, help="of text and template (%(default)s)")
    add("--output-tokens", type=positive, default=64, help="of each answer (%(default)s)")
    add("--images", type=Path, nargs="+", default=[], metavar="FILE", help="one a request, in turn")
    add("--timeout-s", type=float, default=600, help="for one request (%(default)s)")
    try:
        report = asyncio.run(_measure(parser.parse_args(argv)))
    except (LoadError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    print(report.summary())
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
