"""Vigil through HTTP, in the default tree, beside transformers' `generate` in its fastest dtype.

    python -m bench.throughput

A shared machine's speed drifts, so the two take turns on the same prompts, and the figure that
counts is the ratio within a round. Both clocks include prefill.
"""

import asyncio
import multiprocessing
import statistics
import sys
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp

from bench.baseline import Turn, generate
from bench.client import open_session
from bench.flags import parse_flags
from bench.load import LoadError, chat_body, run_load, words_for
from bench.machine import describe_cpu
from bench.prompts import Prompts
from bench.server import Server, ServerError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUT_TOKENS = 128
OUTPUT_TOKENS = 64
WORKLOADS = {"one stream": 1, "16 at once": 16}
DTYPES = ("float32", "bfloat16")
# OpenMP threads spin for up to 200 ms after their work. Waiting that out keeps them off the other
# side's clock, where forbidding them to spin would slow the baseline.
SETTLE_S = 0.5

Chats = list[list[dict[str, Any]]]
Side = Callable[[Chats, int], Awaitable[Turn]]  # runs these chats, for this many tokens each


@dataclass(frozen=True)
class Comparison:
    dtype: str  # the baseline's
    rounds: list[tuple[float, float]]  # tokens/s of Vigil, and of the baseline


async def compare(
    vigil: Side, baselines: dict[str, Side], new_chats: Callable[[], Chats], rounds: int
) -> Comparison:
    """Warms every side up, finds the fastest baseline, and then has it and Vigil take turns."""
    for side in (vigil, *baselines.values()):
        await side(new_chats(), 2)
    trials = {dtype: await _speed(side, new_chats()) for dtype, side in baselines.items()}
    dtype = max(trials, key=trials.__getitem__)
    _progress("transformers: " + ", ".join(f"{d} {s:.1f} tokens/s" for d, s in trials.items()))

    speeds = []
    for number in range(rounds):
        chats = new_chats()
        if number % 2:  # Neither side always goes first, so a steady drift favours neither.
            theirs, ours = await _speed(baselines[dtype], chats), await _speed(vigil, chats)
        else:
            ours, theirs = await _speed(vigil, chats), await _speed(baselines[dtype], chats)
        _progress(f"round {number + 1}: Vigil {ours:.1f}, transformers {theirs:.1f} tokens/s")
        speeds.append((ours, theirs))
    return Comparison(dtype, speeds)


def table(comparisons: dict[str, Comparison]) -> str:
    lines = [
        "| workload | Vigil, tokens/s | transformers, tokens/s | its dtype | ratio | range |",
        "|---|---|---|---|---|---|",
    ]
    for workload, comparison in comparisons.items():
        ours, theirs = map(statistics.median, zip(*comparison.rounds, strict=True))
        ratios = [a / b for a, b in comparison.rounds]
        lines.append(
            f"| {workload} | {ours:.1f} | {theirs:.1f} | {comparison.dtype} "
            f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )
    return "\n".join(lines)


async def measure(url: str, rounds: int) -> dict[str, Comparison]:
    """Compares the server at `url`, which must serve MODEL, on every workload."""
    prompts = Prompts()
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as child:
        async with open_session() as session:
            words = await words_for(session, url, MODEL, INPUT_TOKENS)

            def new_chats(count: int) -> Chats:
                return [prompts.messages(words) for _ in range(count)]

            vigil = partial(_through_http, session, url)
            baselines: dict[str, Side] = {d: partial(_in_child, child, d) for d in DTYPES}
            comparisons = {}
            for workload, count in WORKLOADS.items():
                _progress(workload)
                comparisons[workload] = await compare(
                    vigil, baselines, partial(new_chats, count), rounds
                )
            return comparisons


async def _speed(side: Side, chats: Chats) -> float:
    await asyncio.sleep(SETTLE_S)
    turn = await side(chats, OUTPUT_TOKENS)
    if turn.token_counts != [(INPUT_TOKENS, OUTPUT_TOKENS)] * len(chats):
        raise LoadError(
            f"every request must have {INPUT_TOKENS} tokens in and {OUTPUT_TOKENS} out, "
            f"but they had {turn.token_counts}"
        )
    return turn.tokens_per_s


async def _through_http(
    session: aiohttp.ClientSession, url: str, chats: Chats, output_tokens: int
) -> Turn:
    bodies = [chat_body(MODEL, chat, output_tokens) for chat in chats]
    report = await run_load(session, url, bodies, concurrency=len(bodies))
    if report.failed:
        raise LoadError(report.summary())
    return Turn(report.wall_s, [(o.prompt_tokens, o.output_tokens) for o in report.outcomes])


async def _in_child(
    child: ProcessPoolExecutor, dtype: str, chats: Chats, output_tokens: int
) -> Turn:
    return await asyncio.wrap_future(child.submit(generate, MODEL, dtype, chats, output_tokens))


def _progress(line: str) -> None:
    print(line, file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_flags("bench.throughput", __doc__, argv)
    try:
        with Server(f"model.name={MODEL}", *args.set) as server:
            comparisons = asyncio.run(measure(server.url, args.rounds))
    except (LoadError, ServerError) as error:
        print(error, file=sys.stderr)
        return 1
    print(table(comparisons))
    print(
        f"\nMedians of {args.rounds} rounds. {', '.join([MODEL, *args.set])}, "
        f"{INPUT_TOKENS} tokens in and {OUTPUT_TOKENS} out, on {describe_cpu()}."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
